"""Small files, tokenizers and views of batches for the data tests."""

import json
import random
from contextlib import closing
from itertools import islice

import numpy as np

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.loader import open_data
from lmc.data.prompts import Prompter
from lmc.data.records import Record
from lmc.data.report import read_row

WORDS = "the a cat dog sat ran on under mat hill and then slept naïve café 東京 😀 42 end. why?".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def sentence(rng, low=1, high=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def prose(lines=200, seed=0):
    rng = random.Random(seed)
    return "".join(sentence(rng) + "\n" for _ in range(lines))


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def write(path, content):
    """Bytes, text, or a list of records as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def opened(path, dataset="text", seed=0, **options):
    return open_data(DataConfig(dataset=dataset, path=str(path), **{"length": 8, "batch_size": 2} | options), seed)


def prompt_of(fields, tokenizer, config):
    return Prompter(ModelConfig(), config, tokenizer).prompt(Record("", fields))


def steps(data, count, start=0, rows=None, state=None):
    with closing(data.train_batches(start, rows or range(data.config.batch_size), state)) as batches:
        return list(islice(batches, count))


def everything(data, split="valid", size=4):
    return list(data.eval_batches(split, size, range(size)))


def targets(batches):
    return [int(target) for batch in batches for target in batch.targets[batch.weights > 0]]


def stream_of(data, split):
    """All the ids of a split of plain text."""
    batches = everything(data, split)
    return [int(batches[0].tokens[0, 0]), *targets(batches)]


def marked(data, batches):
    """Each segment as text, with what is trained in brackets."""
    rows = (read_row(batch, row, data.tokenizer) for batch in batches for row in range(len(batch.tokens)))
    return ["".join(f"[{s.text}]" if s.trained else s.text for s in spans) for row in rows for spans in row]


def counts(data, split="train"):
    return next(report for report in data.reports() if report.split == split).counts


def assert_same(batches, expected):
    assert len(batches) == len(expected) > 0
    for batch, other in zip(batches, expected, strict=True):
        for leaf, other_leaf in zip(batch[:5], other[:5], strict=True):
            np.testing.assert_array_equal(leaf, other_leaf)


def subword_tokenizer(folder, kind, template=None):
    """A Hugging Face folder with a byte-level BPE like GPT-2's, or a SentencePiece model like Llama's."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    specials = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    texts = [prose(), "a:\n   b " * 50]
    if kind == "bpe":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        options = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        options = {"special_tokens": specials + [f"<0x{byte:02X}>" for byte in range(256)]}
        texts = prose().replace("😀", "").splitlines()
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=340, show_progress=False, **options))
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = definition["added_tokens"][: len(specials)]
    write(folder / "tokenizer.json", json.dumps(definition))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    write(folder / "tokenizer_config.json", json.dumps(config))
    return str(folder)
