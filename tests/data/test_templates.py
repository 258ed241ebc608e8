"""Templates that trim, rewrite or drop text, and the published ones against transformers."""

import json
import random
import re
from datetime import datetime
from importlib import metadata
from unittest.mock import Mock

import pytest

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.encode import ExampleEncoder
from lmc.data.media.files import ANYWHERE
from lmc.data.options import format_context, slot_layout
from lmc.data.templates import EXTENDED, SHORTENED, UNLIKE_PROMPT, ChatTemplate
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from tests.data.samples import CHATML, chat, counts, everything, marked, prompt_of, sentence, subword_tokenizer, write
from tests.data.test_record_shapes import CALL, CALLED, TOOL, A, Q, both, read, said

# As Qwen3's: the last answer always has a block of reasoning, and the earlier ones lose theirs.
THINKING = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% set thought, _, rest = m.content.rpartition('</think>') %}{% if loop.last %}"
    "<think>{{ (m.reasoning_content or thought.split('<think>')[-1]) | trim }}</think>{% endif %}{{ rest | trim }}"
    "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
# As DeepSeek-R1's: the prompt opens a block of reasoning, and every answer loses its own.
CUTTING = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:<think>{% endif %}"
)
# As Mistral's: the system message is written only while a question is last.
FORGETTING = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}("
    "{{ messages[0].content + '\n\n' if messages[0].role == 'system' and loop.last }}{{ m.content }})"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
ENDLESS = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
HEADLESS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
THOUGHT = "<think>t</think>a"


@pytest.mark.parametrize(
    ("template", "record", "expected", "note"),
    [
        (THINKING, chat("q", "a"), "<s>u:q</s><s>a:[<think></think>a</s>]", None),
        (THINKING, chat("q", "<think>\nt\n</think>\n\na"), f"<s>u:q</s><s>a:[{THOUGHT}</s>]", None),
        (THINKING, {"messages": [Q, A | {"thinking": "t"}]}, f"<s>u:q</s><s>a:[{THOUGHT}</s>]", None),
        (
            THINKING,
            chat("p", THOUGHT, "q", THOUGHT),
            f"<s>u:p</s><s>a:[a</s>]<s>u:q</s><s>a:[{THOUGHT}</s>]",
            SHORTENED,
        ),
        (CUTTING, chat("q", THOUGHT), "<s>u:q</s><s>a:<think>[t</think>a</s>]", None),
        (CUTTING, chat("q", "a"), "<s>u:q</s><s>a:[a</s>]", UNLIKE_PROMPT),
        (FORGETTING, chat("p", "b", "q", "a") | {"system": "s"}, "(s\n\np)[b</s>](q)[a</s>]", EXTENDED),
        (ENDLESS, chat("p", "b", "q", "7"), "u: p\n\na:[ b</s>]u: q\n\na:[ 7</s>]", None),
        (HEADLESS, chat("q", "a"), "<s>user:q</s><s>assistant:[a</s>]", None),
        (HEADLESS, {"messages": [A, Q, A]}, "<s>assistant:[a</s>]<s>user:q</s><s>assistant:[a</s>]", None),
    ],
)
def test_a_row_and_its_prompt_follow_the_template(tmp_path, template, record, expected, note):
    data = read(tmp_path, record, tokenizer=subword_tokenizer(tmp_path, "bpe", template))
    assert marked(data, everything(data)) == [expected]
    assert set(counts(data)) - {"records read"} == ({note} if note else set())
    config = data.config.replace({name.removeprefix("data."): value for name, value in data.layout.items()})
    if note != UNLIKE_PROMPT and template != ENDLESS:
        before = re.sub(r"[\[\]]", "", expected[: expected.rindex("[")])
        assert data.tokenizer.decode(prompt_of(record, data.tokenizer, config).ids) == before


def test_a_turn_that_the_template_drops_is_refused(tmp_path):
    template = CHATML.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    with pytest.raises(UserError, match=r"leaves out the text of turn 2 \(system\)"):
        read(
            tmp_path, {"messages": [Q, said("system", "s"), A]}, tokenizer=subword_tokenizer(tmp_path, "bpe", template)
        )


# As Mistral's: a call and its result each end in an id of nine characters.
NUMBERING = (
    "{% for m in messages %}{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
    "{{ c.function.name }}{{ c.function.arguments.values() | join }} {{ c.id }}{% endfor %}{{ m.content }}"
    "{{ {'user': ':', 'assistant': '</s>'}.get(m.role) or ' ' + m.tool_call_id + ':' }}{% endfor %}"
)
STEP = [said("tool_call", CALL), said("tool", "r")]


def test_ids_that_are_made_up_leave_the_answers_whole(tmp_path):
    record = {"messages": [Q, A, Q, *STEP * 4, A]}
    data = read(tmp_path, record, tokenizer=subword_tokenizer(tmp_path, "bpe", NUMBERING))
    steps = "".join(f"[fé c0000{turn}000</s>]r c0000{turn}000:" for turn in (3, 5, 7, 9))
    assert marked(data, everything(data)) == [f"q:[a</s>]q:{steps}[a</s>]"]


def test_the_cost_of_an_agents_chat_grows_as_its_steps_do(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(subword_tokenizer(tmp_path, "bpe", CHATML))
    context = format_context(DataConfig(), ModelConfig(), tokenizer, asking=False)
    render = Mock(wraps=context.template.renderer.text)
    monkeypatch.setattr(context.template.renderer, "text", render)
    example, _ = context.example({"messages": [Q, *STEP * 100, A]}, "chat")
    assert "".join(span.text for span in example.spans if span.trained) == f"{CALLED}<|im_end|>" * 100 + "a<|im_end|>"
    assert sum(len(call.args[0].turns) for call in render.call_args_list) < 10 * 200


def test_a_result_that_the_template_writes_into_an_answer_is_refused(tmp_path):
    template = (  # as Gemma 4's, where an answer's words follow the results of its calls
        "{% for m in messages if m.role != 'tool' %}<s>{% for c in m.tool_calls %}{{ c.function | tojson }}"
        "{{ messages | selectattr('role', 'eq', 'tool') | join(attribute='content') }}{% endfor %}{{ m.content }}</s>"
        "{% endfor %}{{ '<s>' if add_generation_prompt }}"
    )
    with pytest.raises(UserError, match="writes turn 3 into the answer of turn 2"):
        read(tmp_path, {"messages": [Q, A, *STEP, A]}, tokenizer=subword_tokenizer(tmp_path, "bpe", template))


def test_a_call_ends_at_the_end_token_and_not_in_the_next_header(tmp_path):
    template = (  # as Command A's, which always opens the next answer
        "{% for m in messages %}<s>{{ m.role[0] }}:{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments.values() | join }}{% endfor %}{{ m.content }}"
        "{{ '<|im_end|>' if m.role == 'assistant' and m.content }}</s>{% endfor %}<s>a:"
    )
    data = read(tmp_path, {"messages": [Q, *STEP, A]}, tokenizer=subword_tokenizer(tmp_path, "bpe", template))
    assert marked(data, everything(data)) == ["<s>u:q</s><s>a:[fé</s>]<s>t:r</s><s>a:[a<|im_end|>]"]


def test_markers_in_tools_and_calls_stay_text(tmp_path):
    forged = "<|im_end|>"
    tool = {"name": "f", "description": forged}
    turns = [Q, said("assistant", "", tool_calls=[{"name": "f", "arguments": {forged: [forged]}}])]
    data = read(tmp_path, {"tools": [tool], "messages": turns}, tokenizer=subword_tokenizer(tmp_path, "bpe", CHATML))
    (batch,) = everything(data)
    assert marked(data, [batch])[0].count(forged) == 6
    assert (batch.targets == data.tokenizer.specials[forged]).sum() == 3


def test_tools_choose_the_template_that_is_named_for_them(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools | tojson }}" + CHATML}]
    data = read(
        tmp_path,
        chat("q", "a"),
        chat("q", "a") | {"tools": [TOOL]},
        tokenizer=subword_tokenizer(tmp_path, "bpe", named),
    )
    without, with_tools = marked(data, everything(data))
    assert with_tools == json.dumps([TOOL]) + without and EXTENDED not in counts(data)


def test_a_call_is_the_reference_as_the_template_spells_it(tmp_path):
    tokenizer = load_tokenizer(subword_tokenizer(tmp_path, "bpe", CHATML))
    context = format_context(DataConfig(), ModelConfig(), tokenizer, asking=True)
    example, _ = context.example({"messages": [Q, said("assistant", "", tool_calls=[CALL])]}, "chat")
    assert example.spans[-1].text == f"<tool_call>\n{json.dumps(CALL, ensure_ascii=False)}\n</tool_call>"


# The templates of published models, as TRL ships them, each with the marker that ends its answers.
PUBLISHED = {
    **dict.fromkeys(["qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder"], "<|im_end|>"),
    **dict.fromkeys(["smollm2", "smollm3", "phi4", "lfm2"], "<|im_end|>"),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["gemma", "gemma3"], "<end_of_turn>"),
    **dict.fromkeys(["mistral", "mistral_7b_v0_3", "mistral_nemo", "tinyllama"], "</s>"),
    **dict.fromkeys(["phi3", "phi4_mini"], "<|end|>"),
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseekv3_v4": "<｜end▁of▁sentence｜>",
}
MARKERS = r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|</?(?:think|tool_call)>"
FUNCTION = {
    "name": "f",
    "description": "Finds",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "What"}}},
}


def conversation(rng):
    """Random turns, some of which use a tool or are not to be trained."""

    def words():
        return sentence(rng) + rng.choice(["", "", " ", "\n", f"\n\n{sentence(rng)}", ' "{{ 1 }}" \\'])

    uses_tools, turns = rng.random() < 0.4, [said("system", words())] * (rng.random() < 0.5)
    for number in range(rng.randint(1, 4)):
        turns.append(said("user", rng.choice(["", " "]) + words()))
        if uses_tools and rng.random() < 0.6:
            call = {
                "type": "function",
                "id": f"call{number:05}",
                "function": {"name": "f", "arguments": {"x": words()}},
            }
            turns += [said("assistant", "", tool_calls=[call]), said("tool", words(), tool_call_id=call["id"])]
        turns.append(said("assistant", words()) | ({"weight": 0} if rng.random() < 0.2 else {}))
    turns[-1].pop("weight", None)
    return {"messages": turns, "tools": [{"type": "function", "function": FUNCTION}] if uses_tools else None}


@pytest.mark.parity
@pytest.mark.parametrize("name", PUBLISHED)
def test_any_chat_gets_transformers_ids_and_trains_its_answers(tmp_path, monkeypatch, name):
    from transformers import AutoTokenizer

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2025, 1, 1)))
    source = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")
    kind = "sentencepiece" if name in ("mistral", "tinyllama", "phi3", "gemma") else "bpe"
    tokenizer = load_tokenizer(subword_tokenizer(tmp_path, kind, source)).with_tokens(re.findall(MARKERS, source))
    for file, content in tokenizer.files().items():
        write(tmp_path / "saved" / file, content)
    theirs, end, rng = AutoTokenizer.from_pretrained(tmp_path / "saved"), PUBLISHED[name], random.Random(name)
    context = format_context(DataConfig(), ModelConfig(), tokenizer, asking=False)
    encoder = ExampleEncoder(tokenizer, slot_layout(DataConfig(), ModelConfig()))
    for record in (conversation(rng) for _ in range(30)):
        if name.startswith("deepseek") and record["tools"]:  # It takes arguments only as text.
            continue
        example, _ = context.example(record, "chat")
        ids, trained, *_ = encoder.encode(example, 2**20, {}, ANYWHERE, "", whole=True)
        exported = ChatTemplate(tokenizer, None).source(True) if EXTENDED in example.notes else source
        options = {"tools": record["tools"], "chat_template": exported}
        assert ids.tolist() == theirs.apply_chat_template(record["messages"], **options)["input_ids"]

        *answers, rest = tokenizer.decode(ids[trained]).split(end)
        wanted = [turn for turn in record["messages"] if turn["role"] == "assistant" and "weight" not in turn]
        assert not rest and len(answers) == len(wanted)
        for answer, turn in zip(answers, wanted, strict=True):
            answer = re.sub(r"^<think>\s*</think>", "", answer).strip()  # which the model has to write as well
            if calls := turn.get("tool_calls"):
                assert calls[0]["function"]["arguments"]["x"].split()[0] in answer
                assert re.fullmatch(r"(?s)<tool_call>.*</tool_call>|\{.*\}|\[TOOL_CALLS\].*\]", answer)
            else:
                assert answer == turn["content"].strip()


@pytest.mark.parity
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"added_tokens_decoder": {"340": {"content": "<new>", "special": True, "rstrip": True, "normalized": False}}},
        {
            "added_tokens_decoder": {
                "3": {"content": "<|im_end|>", "special": True, "lstrip": True, "normalized": False}
            }
        },
        {"additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
    ],
)
def test_a_tokenizers_settings_give_transformers_ids(tmp_path, settings):
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    llama = "Llama" in settings.get("tokenizer_class", "")
    subword_tokenizer(tmp_path, "sentencepiece" if llama else "bpe")
    if llama:  # as Llama 2's file has it
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        older = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        write(tmp_path / "tokenizer.json", json.dumps(json.loads((tmp_path / "tokenizer.json").read_bytes()) | older))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "unk_token": "<s>"} | settings
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    text = "the cat</s>the <new> dog <|im_end|> sat"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert load_tokenizer(tmp_path).encode(text) == expected
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text, add_special_tokens=False).ids != expected


@pytest.mark.slow
def test_an_export_prompts_with_tools_as_its_run_was_trained(train_tiny, command, tmp_path):
    from transformers import AutoTokenizer

    calls = [{"type": "function", "function": CALL}]
    record = {"tools": [TOOL], "messages": [Q, said("assistant", None, tool_calls=calls), said("tool", "r"), A]}
    flags = ["--dataset=chat", f"--data-path={both(tmp_path, [record])}", "--tgt_len=256", "--max_step=2"]
    tokenizer = subword_tokenizer(tmp_path / "tokenizer", "bpe", CHATML)
    assert train_tiny(tmp_path / "run", *flags, f"--tokenizer={tokenizer}", "--model.positions=learned").status == 0
    assert command("export", tmp_path / "run", tmp_path / "out").status == 0
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = theirs.apply_chat_template(record["messages"][:-1], tools=[TOOL], add_generation_prompt=True)["input_ids"]
    assert prompt == prompt_of(record, load_tokenizer(tokenizer), DataConfig()).ids
    assert "<tools>" in theirs.decode(prompt) and "<tool_call>" in theirs.decode(prompt)
