"""Reads a Hugging Face tokenizer's files, from a folder or the hub, so that it gives the ids that transformers does."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmc.data.hub import is_hub_name, small_files
from lmc.data.tokenizers.pretrained import Pretrained
from lmc.errors import UserError, import_extra

DEFINITION, CONFIG = "tokenizer.json", "tokenizer_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = (
    *(DEFINITION, CONFIG, "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("chat_template.jinja", TOOL_TEMPLATE, "chat_template.json"),  # The last is a processor's, as in LLaVA.
)
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
GENERAL_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # which take tokenizer.json as it is
Contents = Mapping[str, bytes]


def load_pretrained(place: Any, revision: str | None = None) -> Pretrained:
    """The tokenizer in a folder, or under a name on the hub."""
    with _loading(place):
        folder = download_tokenizer(place, revision) if isinstance(place, str) else place
        if not folder.is_dir():
            raise ValueError("give the folder that holds its files")
        contents = _contents(folder)
        if _json(contents, CONFIG).get("split_special_tokens"):
            raise ValueError(f"its {CONFIG} sets split_special_tokens, under which no marker would be a token")
        if DEFINITION in contents:
            tokenizer = _tokenizer(contents)
            ends = "eos_token" in tokenizer.named or _json(contents, CONFIG).get("tokenizer_class") in GENERAL_CLASSES
            if ends and not _is_overruled(contents):
                return tokenizer
            if ends:
                return _overruled(contents)
        # Older folders hold only a vocabulary, or leave the markers to the tokenizer's class.
        converted = _converted(str(place), folder.name if isinstance(place, str) else None)
        if DEFINITION not in converted or (tokenizer := _tokenizer(converted)).vocab_size <= len(tokenizer.specials):
            raise ValueError("it has no tokenizer.json, and none can be made from its files")
        return tokenizer


def download_tokenizer(name: str, revision: str | None) -> Path:
    """The local folder of a tokenizer on the hub, which is named after its commit."""
    with _loading(name):
        if not is_hub_name(name):
            raise ValueError("there is no such folder")
        return Path(small_files(name, FILES, revision))


@contextmanager
def _loading(place: Any) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The libraries raise bare exceptions for a damaged file.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(
            f"Cannot load the tokenizer {place}: {reason}. A tokenizer is char, byte, bpe:N, a folder or a hub name"
        ) from None


def _contents(folder: Any) -> Contents:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}


def _text(contents: Contents, name: str) -> str:
    content = contents.get(name, b"")
    try:
        return content.decode(json.detect_encoding(content))
    except ValueError as error:
        raise ValueError(f"{name} is damaged ({error})") from None


def _json(contents: Contents, name: str) -> Any:
    text = _text(contents, name) if name in contents else "{}"
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged ({error})") from None


def _spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _tokenizer(contents: Contents) -> Pretrained:
    config, extra = _json(contents, CONFIG), _json(contents, "special_tokens_map.json")
    named = {name: _spelling(token) for name in NAMED_TOKENS if (token := config.get(name) or extra.get(name))}
    definition, model = _text(contents, DEFINITION), _json(contents, "config.json")
    if "eos_token" not in named:
        backend = import_extra("tokenizers", "hf").Tokenizer.from_str(definition)
        for role in ("bos_token", "eos_token"):
            if isinstance(index := model.get(f"{role}_id"), int) and backend.id_to_token(index):
                named[role] = backend.id_to_token(index)
    return Pretrained(definition, named, _chat_template(contents)).with_tokens(list(named.values()))


def _chat_template(contents: Contents) -> str | None:
    """The default one. As in transformers, a chat with tools gets the one named tool_use, if there is such."""
    given = _text(contents, "chat_template.jinja") or _json(contents, "chat_template.json").get("chat_template")
    given = given or _json(contents, CONFIG).get("chat_template")
    named = {item["name"]: item["template"] for item in given} if isinstance(given, list) else {"default": given}
    default, for_tools = named.get("default"), _text(contents, TOOL_TEMPLATE) or named.get("tool_use")
    if not (default and for_tools) or for_tools.removesuffix("\n") in default:
        return default
    # The empty values keep the white space at each template's ends as it was.
    first, second = ("{{ '' }}" + template.removesuffix("\n") + "{{ '' }}" for template in (for_tools, default))
    return "{% if tools %}" + first + "{% else %}" + second + "{% endif %}"


def _is_overruled(contents: Contents) -> bool:
    """Whether the other files may change what tokenizer.json says. Asking transformers takes seconds."""
    config, definition = _json(contents, CONFIG), _json(contents, DEFINITION)
    listed = {token["content"]: token for token in definition.get("added_tokens", ())}
    declared = [*config.get("added_tokens_decoder", {}).values(), *_json(contents, "added_tokens.json")]
    for settings in (config, _json(contents, "special_tokens_map.json")):
        declared += [token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)]
        for tokens in filter(None, map(settings.get, ("additional_special_tokens", "extra_special_tokens"))):
            declared += tokens.values() if isinstance(tokens, dict) else tokens
    for token in declared:
        own = listed.get(_spelling(token))
        flags = ("lstrip", "rstrip", "single_word", "normalized") if isinstance(token, dict) else ()
        if own is None or any(token.get(flag, own.get(flag)) != own.get(flag) for flag in flags):
            return bool(_spelling(token))
    # A model's own class builds its handling of spaces anew, from `legacy` and `add_prefix_space`.
    spaces = json.dumps([definition.get("normalizer"), definition.get("pre_tokenizer")], ensure_ascii=False)
    own_class = config.get("tokenizer_class") or _json(contents, "config.json").get("model_type")
    prefixed = bool(config.get("add_prefix_space")) != ('"add_prefix_space": true' in spaces)
    return own_class not in (None, *GENERAL_CLASSES) and ("▁" in spaces or ("add_prefix_space" in config and prefixed))


def _overruled(contents: Contents) -> Pretrained:
    """With the definition that transformers arrives at."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in contents.keys() - {TOOL_TEMPLATE}:
            Path(scratch, name).write_bytes(contents[name])
        # No code of the model's is run, so its own tokenizer class cannot be had.
        Path(scratch, CONFIG).write_text(json.dumps(_json(contents, CONFIG) | {"auto_map": {}}))
        return _tokenizer({**contents, DEFINITION: _converted(scratch, None)[DEFINITION]})


def _converted(name: str, revision: str | None) -> Contents:
    auto = import_extra("transformers", "hf").AutoTokenizer
    with tempfile.TemporaryDirectory() as scratch:
        auto.from_pretrained(name, revision=revision, trust_remote_code=False).save_pretrained(scratch)
        return _contents(Path(scratch))
