"""A model's files, in a folder or on the hub."""

import glob
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from etils import epath

from lmc.data.hub import is_hub_name, small_files
from lmc.data.tokenizers.published import FILES as TOKENIZER_FILES
from lmc.errors import UserError, import_extra, suggestion
from lmc.weights.storage import exists, locate, reading

CONFIG, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "lmc.json"  # in an export: its files, the checkpoint that it holds, and how its prompts are laid out
PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
VIDEO_PROCESSOR, CHAT_TEMPLATES = "video_preprocessor_config.json", "additional_chat_templates"
SMALL_FILES = (
    *TOKENIZER_FILES,
    *("vocabulary.json", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "chat_template.json"),
    *(ADAPTER_CONFIG, GENERATION, NOTES, f"{WEIGHTS}.index.json", IMAGE_PROCESSOR, PROCESSOR),
    *(VIDEO_PROCESSOR, f"{CHAT_TEMPLATES}/*.jinja"),
)
MAX_JSON_BYTES = 2**26  # the index of a model with many experts has tens of megabytes
PICKLED = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Folder:
    """A local folder, or NAME or NAME@REVISION on the hub, whose weights are downloaded only when they are needed."""

    def __init__(self, ref: str) -> None:
        path = Path(locate(ref))
        with reading(path):
            self.on_hub = not exists(epath.Path(path))
        self._repository, _, revision = ref.partition("@")
        if os.path.isfile(path):
            raise UserError(f"{ref} is a file. Give the folder that holds the model's {CONFIG} and safetensors.")
        if self.on_hub and not is_hub_name(self._repository):
            beside = glob.glob(os.path.join(glob.escape(str(path.parent)), "*", ""))
            near = suggestion(path.name, (Path(folder).name for folder in beside))
            raise UserError(
                f"There is no folder {ref}.{near} A model is a run folder, a Hugging Face folder, or a hub name "
                "that does not start with the name of a local folder."
            )
        if self.on_hub:
            failure = f"{ref} is not a folder, and the hub did not give a model of that name"
            fetch = partial(small_files, self._repository, SMALL_FILES, revision or None)
            path = _from_hub(fetch, failure, "Check the name, or the connection.")
        self.path = path  # the hub's cache names a snapshot after its commit
        self.name = f"{self._repository}@{path.name}" if self.on_hub else str(path)

    def files(self, weights: Iterable[Path]) -> dict[str, epath.Path]:
        """Those that lmc reads: the given `weights` and the small ones, with the config last."""
        small = [name for name in SMALL_FILES if name != CONFIG and self.has(name)]
        small += [f"{CHAT_TEMPLATES}/{path.name}" for path in self.chat_templates()]
        names = [*(path.name for path in weights), *small, CONFIG]
        return {name: epath.Path(self.path, name) for name in names}

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has_weights(self) -> bool:
        """Whether they can be read without a download."""
        return not self.on_hub or any(self.path.glob("model*.safetensors"))

    def chat_templates(self) -> list[Path]:
        return sorted(self.path.glob(f"{CHAT_TEMPLATES}/*.jinja"))

    def json(self, name: str) -> dict[str, Any]:
        """In UTF-8, UTF-16 or UTF-32, which the decoder tells apart."""
        where = f"{self.name}/{name}"
        try:
            if (self.path / name).stat().st_size > MAX_JSON_BYTES:
                raise UserError(f"{where} is over {MAX_JSON_BYTES // 2**20} MiB, the limit for a model's JSON file.")
            content = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            raise UserError(f"{self.name} is neither a run nor a Hugging Face model: it has no {name}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{where} cannot be read ({error}). Repair it, or fetch it again.") from None
        if not isinstance(content, dict):
            raise UserError(f"{where} must hold a JSON object.")
        return content

    def optional(self, name: str) -> dict[str, Any]:
        """As `json`, but a missing file is empty."""
        return self.json(name) if self.has(name) else {}

    def image_processor(self) -> dict[str, Any]:
        """The settings by which transformers prepares this model's pictures."""
        return self.optional(PROCESSOR).get("image_processor") or self.optional(IMAGE_PROCESSOR)

    def settings(self) -> dict[str, Any]:
        return self.json(CONFIG) | {"image_processor": self.image_processor()}

    def first_bytes(self, tensor: str) -> bytes | None:
        """Of a tensor on the hub, if it is there, without downloading its file."""
        name = self.optional(f"{WEIGHTS}.index.json").get("weight_map", {tensor: WEIGHTS}).get(tensor)
        if name is None:
            return None
        hub = import_extra("huggingface_hub", "hf").HfFileSystem()
        with hub.open(f"{self.name}/{name}", block_size=2**16) as file:
            size = min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)
            entry = json.loads(file.read(size)).get(tensor)
            if entry is None:
                return None
            start, stop = entry["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            return bytes(file.read(min(stop - start, 2**12)))

    def weights(self, name: str) -> Path:
        """A safetensors file. From the hub, it is of the same revision as the config."""
        if self.has(name):
            return self.path / name
        pickles = "Pickled weights (.bin, .pt) can run code and are never read: convert them to safetensors."
        if self.on_hub:
            fetch = partial(import_extra("huggingface_hub", "hf").hf_hub_download, revision=self.path.name)
            failure = f"The hub did not give {name} of {self.name}"
            return _from_hub(lambda: fetch(self._repository, name), failure, f"Check the connection. {pickles}")
        pickled = any(file.suffix.lower() in PICKLED for file in self.path.iterdir())
        raise UserError(f"{self.name} has no {name}. {pickles if pickled else 'Fetch or copy the model again.'}")


def _from_hub(fetch: Callable[[], str], failure: str, advice: str) -> Path:
    try:
        return Path(fetch())
    except UserError:
        raise
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{failure} ({reason.rstrip('.')}). {advice}") from None


def json_bytes(content: dict[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
