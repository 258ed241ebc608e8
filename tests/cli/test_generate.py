"""lmc generate and lmc export, as a user calls them."""

import json
import sys

import pytest

from lmc.cli.main import printable
from lmc.weights.huggingface.export import export
from lmc.weights.source import Source
from tests.exports import GPT2, LETTERS, adapted, in_memory

SHORT = ("--max-new-tokens=8", "--mesh.data=1", "--ignore-eos")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    export(adapted(root / "base", GPT2, {"adapter.kind": "lora"})[0], root / "adapter")
    return root


@pytest.fixture
def replies(command):
    def run(*words):
        status, out, err = command("generate", *words, *SHORT, "--json")
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run


def test_json_plain_and_streamed_output_hold_the_same_new_text(command, replies, folder, monkeypatch):
    words = (folder / "base", "--prompt", "a cat", "--temperature=1")
    (reply,) = replies(*words)
    assert reply == {
        "text": LETTERS.decode(reply["tokens"]),
        "tokens": reply["tokens"],
        "finish": "length",
        "prompt_tokens": 5,
    }
    assert len(reply["tokens"]) == 8
    assert command("generate", *words, *SHORT).out == reply["text"] + "\n"

    pieces, write = [], sys.stdout.write
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "write", lambda text: pieces.append(text) or write(text))
    assert command("generate", *words, *SHORT).out == reply["text"] + "\n"
    assert len(list(filter(None, pieces))) == 9
    assert "\x1b" not in printable("\x1b]0;title\x07")


def test_records_are_answered_in_order_and_without_their_answers(replies, folder, tmp_path):
    question = {"from": "human", "value": "a?"}
    records = [{"prompt": "a cat"}, {"conversations": [question, {"from": "gpt", "value": "no"}]}, {"prompt": ""}]
    path = tmp_path / "prompts.JSONL"
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, records)).encode())
    text, chat, empty = replies(folder / "base", "--input", path, "--batch-size=1")
    assert [text] == replies(folder / "base", "--prompt", "a cat")
    assert [chat] == replies(folder / "base", "--prompt", "a?", "--chat")
    assert [chat] == replies(folder / "base", "--prompt", "User:\na?\nAssistant:\n")
    assert empty["prompt_tokens"] == 1


def test_an_export_remembers_that_its_model_chats(replies, tmp_path):
    chatting = {"prompting": {"dataset": "chat", "prompt_format": "plain"}}
    export(Source(**vars(in_memory(GPT2)[0]) | chatting), tmp_path / "out")
    assert replies(tmp_path / "out", "--prompt=a?")[0]["prompt_tokens"] == len("User:\na?\nAssistant:\n")
    assert replies(tmp_path / "out", "--prompt=a?", "--no-chat")[0]["prompt_tokens"] == 2


@pytest.mark.slow
def test_an_adapter_can_be_switched_off_or_merged(command, replies, folder, tmp_path):
    prompt = ("--prompt", "a cat", "--temperature=0.3")
    with_adapter, plain = replies(folder / "adapter", *prompt), replies(folder / "base", *prompt)
    assert with_adapter != plain
    assert replies(folder / "adapter", *prompt, "--no-adapter", "--base", folder / "base") == plain
    assert "AutoModelForCausalLM" in command("export", folder / "adapter", tmp_path / "out", "--merge").out
    assert replies(tmp_path / "out", *prompt) == with_adapter


def test_a_run_with_no_counterpart_is_exported_with_the_reason(command, replies, tiny_run, tmp_path):
    status, out, _ = command("export", f"{tiny_run}@last", tmp_path / "out")
    assert status == 0 and "no counterpart for: model.positions sinusoidal" in out
    assert replies(tmp_path / "out", "--prompt=the") == replies(f"{tiny_run}@last", "--prompt=the")
    assert command("export", tiny_run, tiny_run).status == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either --prompt"),
        (["--prompt", "a" * 33], "33 tokens, but the model reads 32"),
        (["--prompt=a%"], "'%' is not among"),
        (["--prompt=a", "--temperature=nan"], "temperature"),
        (["--prompt=a", "--temperature=0", "--top-k=5"], "need a temperature"),
        (["--prompt=a", "--top-p=0"], "top-p"),
        (["--prompt=a", "--max-new-tokens=0"], "max-new-tokens"),
        (["--prompt=a", "--no-chat", "--tokenizer-prompt-format=plain"], "cannot go with --no-chat"),
        (["--prompt=a", "--no-adapter"], "not an adapter"),
        (["--prompt=a", "--compute.remat=full"], "does not apply"),
        (["--prompt=a", "--mesh.tensor=8"], "model.heads is 4"),
        (["--input=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_mistakes_are_named(command, folder, words, message):
    status, out, err = command("generate", folder / "base", *words)
    assert (status, out) == (2, "") and message in err


@pytest.mark.full
def test_two_hosts_share_a_model_and_one_prints(children, replies, folder):
    words = (folder / "base", "--prompt", "a cat", "--temperature=1")
    leader, other = children.job("generate", *words, *SHORT, "--mesh.tensor=2", "--json")
    assert (leader.status, other.status) == (0, 0), leader.err + other.err
    assert [json.loads(leader.out)] == replies(*words)
    assert "text" not in other.out
