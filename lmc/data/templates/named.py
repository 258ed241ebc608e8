"""The layouts that `data.prompt_format` names, each as a Jinja template."""

import json
import re
from typing import NamedTuple

from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class ChatLayout(NamedTuple):
    """In `end`, {eos} is the tokenizer's end token."""

    headers: dict[str, str]  # before each role's text
    close: str  # after a turn that is not an answer
    end: str  # the trained marker after an answer
    gap: str = ""  # after that marker
    lead: str = ""  # between the header and an answer, and trained with it
    starts: bool = True  # whether the tokenizer's start token comes first
    trims: bool = False


def _headers(frame: str, tool: str = "tool") -> dict[str, str]:
    roles = {"system": "system", "user": "user", "assistant": "assistant", "tool": tool}
    return {role: frame.format(name) for role, name in roles.items()}


CHATML = ChatLayout(_headers("<|im_start|>{}\n"), "<|im_end|>\n", "<|im_end|>", "\n", starts=False)
LLAMA3_HEADERS = _headers("<|start_header_id|>{}<|end_header_id|>\n\n", tool="ipython")
PLAIN_HEADERS = {role: header.title() for role, header in _headers("{}:\n").items()}
LAYOUTS = {
    "plain": ChatLayout(PLAIN_HEADERS, "\n", "{eos}", "\n"),
    "mistral": ChatLayout({"user": "[INST] ", "assistant": ""}, "[/INST]", "{eos}", lead=" "),
    "nvlm-yi-34b": CHATML._replace(starts=True),
    **dict.fromkeys(["llama3", "llama3p1"], ChatLayout(LLAMA3_HEADERS, "<|eot_id|>", "<|eot_id|>", trims=True)),
    **dict.fromkeys(["chatml", "qwen2p0", "qwen2p5"], CHATML),
}


def named_source(name: str, tokenizer: Tokenizer) -> str:
    """The layout's template, without the start token."""
    layout = LAYOUTS[name]
    end = tokenizer.end_token if layout.end == "{eos}" else layout.end
    markers = dict.fromkeys(re.findall(r"<\|\w+\|>", layout.headers["user"] + layout.end))
    if missing := [f"'{marker}'" for marker in markers if marker not in tokenizer.specials]:
        raise UserError(
            f"data.prompt_format {name} needs tokens that this tokenizer lacks. "
            f"Add them with --data.special_tokens {' '.join(missing)}"
        )
    content = "(message['content'] | trim)" if layout.trims else "message['content']"
    lines = ["{%- for message in messages -%}"]
    for role, header in layout.headers.items():
        before, after = (header + layout.lead, end + layout.gap) if role == "assistant" else (header, layout.close)
        turn = f"{{{{- {quoted(before)} + {content} + {quoted(after)} -}}}}"
        lines.append(f"  {{%- if message['role'] == {quoted(role)} -%}}{turn}{{%- endif -%}}")
    prompt = f"{{%- if add_generation_prompt -%}}{{{{- {quoted(layout.headers['assistant'])} -}}}}{{%- endif -%}}"
    return "\n".join([*lines, "{%- endfor -%}", prompt])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
