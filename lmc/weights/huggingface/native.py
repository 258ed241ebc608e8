"""Our own export format, for models and adapters that transformers and PEFT cannot express.

It is a Hugging Face folder in all but its `model_type`: config.json holds our options, and tensors keep our names.
"""

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from lmc.config import AdapterConfig, Config, ModelConfig
from lmc.config.migration import FORMAT_VERSION, check_version
from lmc.config.section import validated
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface.base_paths import full_name
from lmc.weights.huggingface.config_json import Settings, parsing
from lmc.weights.huggingface.files import ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Folder
from lmc.weights.huggingface.safetensors_io import Tensors
from lmc.weights.huggingface.weight_names import place
from lmc.weights.source import BaseRef, Source

MODEL_TYPE = "lmc"


def native_config(model: ModelConfig, adapter: AdapterConfig, base: BaseRef | None) -> Settings:
    options = model.explicit().model_dump(mode="json") | to_jsonable_python(model.plugin_values())
    for name in ("image", "video", "audio"):
        if getattr(model, name) == getattr(Config().model, name):
            del options[name]
    settings = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, "model": options}
    if base is None:
        return settings
    return settings | {"adapter": adapter.model_dump(mode="json", exclude={"output"}), "base": base._asdict()}


def open_native(folder: Folder, settings: Settings) -> Source:
    where = f"{folder.name}/{CONFIG}"
    settings = check_version(settings, where)
    with parsing(where):
        model = validated(ModelConfig, settings["model"])
        adapter = validated(AdapterConfig, settings.get("adapter", {}))
        base = TypeAdapter(BaseRef).validate_python(settings["base"]) if adapter.kind else None
        base = base and base._replace(name=full_name(base.name, folder.path))
        if not (model.vocab_size and model.max_positions):
            raise UserError("model.vocab_size and model.max_positions must be set.")

    tensors = Tensors(folder, ADAPTER_WEIGHTS if base else WEIGHTS)
    shapes = {name: spec.shape for name, spec in specs(Decoder(model, adapter)).items()}
    own = {name: shape for name, shape in shapes.items() if not base or is_adapter(name) or name in tensors.shapes}
    tensors.check(own)
    return Source(
        name=folder.name,
        model=model,
        adapter=adapter,
        tokenizer=load_tokenizer(folder.path),
        read=lambda wanted: {name: place(tensors[name], like) for name, like in wanted.items()},
        fingerprint=lambda: tensors.fingerprint,
        base=base,
        names=frozenset(own) if base else None,
        files=None if folder.on_hub else lambda: folder.files(tensors.paths),
    )
