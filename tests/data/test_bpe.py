"""--tokenizer bpe:N"""

import pytest

from lmc.config.data import DataConfig
from lmc.data.tokenizers import load_tokenizer
from lmc.data.tokenizers.bpe import sample
from lmc.errors import UserError
from tests.data.samples import chat, opened, prose, write
from tests.runs import TINY

pytest.importorskip("tokenizers")


@pytest.mark.parametrize("kind", ["text", "documents", "chat", "stream"])
def test_it_has_its_size_reads_any_text_and_learns_only_from_what_trains(tmp_path, kind):
    def tokenizer(name, held_out):
        for split, text in {"train": prose(), "valid": held_out}.items():
            records = [chat("the", line) if kind == "chat" else {"text": line} for line in text.splitlines()]
            write(
                tmp_path / name / f"{split}.{'txt' if kind == 'text' else 'jsonl'}", text if kind == "text" else records
            )
        dataset = {"chat": "chat", "stream": "hf"}.get(kind, "text")
        options = {"streaming": kind == "stream", "cache_dir": f"{tmp_path}/cache-{name}", "length": 64}
        return opened(tmp_path / name, dataset, tokenizer="bpe:300", **options).tokenizer

    one, other = tokenizer("one", "zq zq\n" * 2000), tokenizer("other", "the cat\n")
    assert one.vocab_size == 300 and one.files() == other.files()
    assert len(one.encode(" the")) == 1 and one.encode("<|endoftext|>") == [one.eos_id]
    assert one.decode(one.encode(text := " Ünseen\t字 \r\n")) == text


def test_a_size_that_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"only enough for --tokenizer bpe:3\d\d"):
        opened(write(tmp_path / "a.txt", prose()), tokenizer="bpe:8192")
    for name in ("bpe:256", "bpe:8k", "bpe:"):
        with pytest.raises(UserError, match="takes a size from 257"):
            DataConfig().replace({"tokenizer": name})


def test_the_sample_is_bounded_and_even():
    kept = sample((f"{number:036}<a>" for number in range(10**9)), ["<a>"], size=10_000, reach=100_000)
    assert [int(text) for text in kept] == list(range(0, 1000, 16))


@pytest.mark.slow
def test_a_run_keeps_it_and_exports_it(command, tmp_path):
    text, run = write(tmp_path / "a.txt", prose()), tmp_path / "run"
    train = ["train", *TINY, "--mesh.data=1", f"--data-path={text}", "--tokenizer=bpe:300", "--special-tokens=<a>"]
    assert command(*train, f"--run-dir={run}", "--max_step=4").status == 0
    assert "Resuming from step 4" in command(*train, f"--run-dir={run}").err
    assert command("inspect", *train[1:], f"--init-from={run}").status == 0
    assert "is not the tokenizer of" in command("inspect", *train[1:], f"--init-from={run}", "--tokenizer=bpe:299").err
    assert command("export", run, tmp_path / "export").status == 0
    assert load_tokenizer(tmp_path / "export").encode(prose(5) + "<a>") == load_tokenizer(run).encode(prose(5) + "<a>")
