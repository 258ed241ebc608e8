"""Reading the configs that lie beside config.json: those of generation, the tokenizer and the processor."""

from typing import Any

from lmc.config.generation import off_default
from lmc.data.tokenizers.published import NAMED_TOKENS
from lmc.weights.huggingface.config_json import Settings, parsing
from lmc.weights.huggingface.files import CONFIG, GENERATION, IMAGE_PROCESSOR, PROCESSOR, VIDEO_PROCESSOR, Folder
from lmc.weights.inherited import Inherited

PROVENANCE = ("_from_model_config", "_commit_hash", "transformers_version")
TOKENIZER_KEYS = ("padding_side", "truncation_side", "chat_control_tokens", "sanitize_control_tokens")
REPLY_PARSERS = ("response_template", "response_schema")
PADS_LEFT = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")  # by the class's default


def read_inherited(folder: Folder) -> Inherited:
    config, tokenizer = folder.optional(CONFIG), folder.optional("tokenizer_config.json")
    with parsing(f"A generation, tokenizer or processor setting of {folder.name}"):
        return Inherited(
            _generation(folder, config),
            _tokenizer(folder.optional("special_tokens_map.json") | tokenizer),
            _chat_templates(folder, tokenizer.get("chat_template")),
            _video_processor(folder),
            str(config["model_type"]) if "model_type" in config else None,
        )


def _generation(folder: Folder, config: Settings) -> Settings:
    """Before there was a generation_config.json, its keys lay in config.json."""
    if not folder.has(GENERATION):
        return off_default(config.get("text_config") or {}) | off_default(config)
    return {key: value for key, value in folder.json(GENERATION).items() if value is not None and key not in PROVENANCE}


def _tokenizer(config: Settings) -> Settings:
    kept = {key: config[key] for key in (*TOKENIZER_KEYS, *REPLY_PARSERS) if config.get(key)}
    if longest := config.get("model_max_length") or config.get("max_len"):
        kept["model_max_length"] = int(longest)
    if str(config.get("tokenizer_class")).removesuffix("Fast") in PADS_LEFT:
        kept.setdefault("padding_side", "left")

    # transformers 4 keeps the named ones in extra_special_tokens, and 5 the others.
    extra = config.get("extra_special_tokens")
    listed = extra if extra and isinstance(extra, list) else config.get("additional_special_tokens") or []
    named = {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str | dict)}
    named |= (extra if isinstance(extra, dict) else {}) | (config.get("model_specific_special_tokens") or {})
    named = {key: _content(token) for key, token in named.items() if key not in NAMED_TOKENS}
    tokens = {"additional_special_tokens": list(map(_content, listed)), "extra_special_tokens": named}
    return kept | {key: value for key, value in tokens.items() if value}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _chat_templates(folder: Folder, listed: Any) -> dict[str, str]:
    """Files take the place of the config's list."""
    templates = {path.stem: path.read_text(encoding="utf-8-sig") for path in folder.chat_templates()}
    if isinstance(listed, list | dict) and not (templates or folder.has("chat_template.jinja")):
        templates = listed if isinstance(listed, dict) else {item["name"]: item["template"] for item in listed}
    return {str(name): str(template) for name, template in templates.items() if name != "default"}


def _video_processor(folder: Folder) -> Settings:
    """It lies in the processor's file, in its own, or with the image processor's, according to the folder's age."""
    own = folder.optional(PROCESSOR).get("video_processor") or folder.optional(VIDEO_PROCESSOR)
    shared = folder.optional(IMAGE_PROCESSOR)
    return dict(own or (shared if "video_sampling" in shared else {}))
