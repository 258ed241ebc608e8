"""The tokenizer files of an export, so that transformers reads text and chats exactly as the model was trained to."""

import json

from lmc.data.templates import NamedTemplate
from lmc.data.tokenizers import Tokenizer, Vocabulary
from lmc.data.tokenizers.pretrained import Pretrained
from lmc.errors import import_extra


def tokenizer_files(tokenizer: Tokenizer, prompt_format: str | None) -> dict[str, bytes]:
    """A vocabulary of ours is written in both forms, since only our own knows that its tokens are characters."""
    files = tokenizer.files()
    if isinstance(tokenizer, Vocabulary):
        files |= _as_pretrained(tokenizer).files()
    if prompt_format and prompt_format != "template":
        files["chat_template.jinja"] = _template(NamedTemplate(prompt_format, tokenizer), tokenizer).encode()
    return files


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


def _template(chat: NamedTemplate, tokenizer: Tokenizer) -> str:
    """A named prompt format as a Jinja template."""
    layout = chat.layout

    def text(words: str) -> str:
        return json.dumps(words, ensure_ascii=False)

    content = "(message.content | trim)" if layout.trims else "message.content"
    lines = [f"{{{{- {text(tokenizer.decode(chat.start_ids))} -}}}}", "{%- for message in messages -%}"]
    for role, header in layout.headers.items():
        before, after = (header + layout.lead, chat.end + layout.gap) if role == "assistant" else (header, layout.close)
        turn = f"{{{{- {text(before)} + {content} + {text(after)} -}}}}"
        lines.append(f"  {{%- if message.role == {text(role)} -%}}{turn}{{%- endif -%}}")
    prompt = f"{{%- if add_generation_prompt -%}}{{{{- {text(layout.headers['assistant'])} -}}}}{{%- endif -%}}"
    return "\n".join([*lines, "{%- endfor -%}", prompt])
