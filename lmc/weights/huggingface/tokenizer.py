"""The tokenizer files of an export, so that transformers reads text and chats exactly as the model was trained to."""

import json
import re

from lmc.data.templates import ChatTemplate
from lmc.data.tokenizers import Tokenizer, Vocabulary
from lmc.data.tokenizers.pretrained import Pretrained
from lmc.errors import UserError, import_extra
from lmc.weights.huggingface.auxiliary_configs import REPLY_PARSERS
from lmc.weights.huggingface.files import CHAT_TEMPLATES
from lmc.weights.inherited import Inherited


def tokenizer_files(
    tokenizer: Tokenizer, prompt_format: str | None, extend: bool = False, media: bool = False
) -> dict[str, bytes]:
    """A vocabulary of ours is written in both forms, since only our own knows that its tokens are characters."""
    files = tokenizer.files()
    if isinstance(tokenizer, Vocabulary):
        files |= _as_pretrained(tokenizer).files()
    if prompt_format:
        files["chat_template.jinja"] = ChatTemplate(tokenizer, prompt_format, media=media).source(extend).encode()
    return files


def with_inherited(files: dict[str, bytes], tokenizer: Tokenizer, inherited: Inherited) -> dict[str, bytes]:
    """The same files with the base's settings and named templates, which `Tokenizer.files` must leave out."""
    if "tokenizer_config.json" not in files:
        return files
    settings, templates = dict(inherited.tokenizer), inherited.chat_templates
    # transformers would add any of these that the vocabulary lacks, and so give other ids.
    if listed := settings.get("additional_special_tokens"):
        settings["additional_special_tokens"] = [token for token in listed if token in tokenizer.specials]
    if named := settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = {name: token for name, token in named.items() if token in tokenizer.specials}
    if files.get("chat_template.jinja") != tokenizer.files().get("chat_template.jinja"):  # trained in another layout
        settings, templates = {key: settings[key] for key in settings if key not in REPLY_PARSERS}, {}
    for name in templates:
        if not re.fullmatch(r"\w[\w .-]{0,99}", name):
            raise UserError(f'The chat template "{name[:100]}" needs a name that a file can have.')
    config = json.dumps(settings | json.loads(files["tokenizer_config.json"]), indent=2, sort_keys=True)
    more = {f"{CHAT_TEMPLATES}/{name}.jinja": template.encode() for name, template in templates.items()}
    return more | files | {"tokenizer_config.json": config.encode()}


def _as_pretrained(vocabulary: Vocabulary) -> Pretrained:
    library = import_extra("tokenizers", "hf")
    spell = {"word": str, "char": chr, "byte": _byte_letters().__getitem__}[vocabulary.unit]
    ids = {spell(symbol): index for index, symbol in enumerate(vocabulary.symbols)}
    if vocabulary.unit == "word":
        backend = library.Tokenizer(library.models.WordLevel(ids, unk_token=vocabulary.unknown or "<unk>"))
        backend.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    else:  # with no merges, byte-pair encoding leaves each symbol a token
        backend = library.Tokenizer(library.models.BPE(ids, []))
        backend.decoder = library.decoders.ByteLevel() if vocabulary.unit == "byte" else library.decoders.Fuse()
    if vocabulary.unit == "byte":
        backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    steps = [library.normalizers.Lowercase()] if vocabulary.lower else []
    newline = vocabulary.newline
    if newline is not None:
        steps.append(library.normalizers.Replace("\n", newline and f" {newline} "))
    if steps:
        backend.normalizer = library.normalizers.Sequence(steps)
    backend.add_special_tokens(list(vocabulary.specials))
    if vocabulary.opening:
        start = [(newline, vocabulary.start_ids[0])]
        backend.post_processor = library.processors.TemplateProcessing([newline, "$A"], special_tokens=start)
    return Pretrained(backend.to_str(), vocabulary.template_tokens, None)


def _byte_letters() -> list[str]:
    """The letter that stands for each byte in byte-level vocabularies: itself if visible, else the next from U+0100."""
    stand_ins = map(chr, range(256, 512))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)]
