"""Rows of several records."""

import random
from collections import Counter

import numpy as np
import pytest

from lmc.data.rows.packing import pack
from tests.data.samples import chat, everything, marked, opened, sentence, steps, write
from tests.support import MLA, assert_close, build, logits, randomized, tiny_config


def test_each_pack_takes_the_largest_that_fits():
    sizes = [2, 3, 4, 5, 6]
    assert [[sizes[index] for index in chosen] for chosen in pack(sizes, 10)] == [[6, 4], [5, 3, 2]]


def pairs(batches):
    """The inputs and targets that are trained."""
    return Counter(
        pair for b in batches for pair in zip(b.tokens[b.weights > 0], b.targets[b.weights > 0], strict=True)
    )


def test_an_epoch_of_packed_documents_trains_every_pair_once(tmp_path):
    rng = random.Random(0)
    for seed in range(15):
        texts = [sentence(rng) for _ in range(rng.randint(1, 30))]
        for split in ("train", "valid"):
            write(tmp_path / f"{split}.jsonl", [{"text": text} for text in texts])
        options = {"length": rng.randint(1, 80), "packing_buffer": rng.randint(1, 12), "shuffle": bool(seed % 2)}
        data = opened(tmp_path, seed=seed, batch_size=1, **options)
        batches = steps(data, int(data.steps_per_epoch))
        expected = Counter(pair for t in texts for pair in zip(t.encode(), [*t.encode()[1:], 256], strict=True))
        assert pairs(batches) == pairs(everything(data)) == expected
        for batch in batches:
            for segment in range(1, batch.segments.max() + 1):
                positions = batch.positions[batch.segments == segment]
                assert positions.tolist() == list(range(len(positions)))


def test_short_chats_fill_their_rows(tmp_path):
    rng = random.Random(0)
    records = sorted((chat(sentence(rng), sentence(rng)) for _ in range(1000)), key=lambda record: len(str(record)))
    path = write(tmp_path / "talk.jsonl", records)
    packed, apart = (opened(path, "chat", length=256, batch_size=1, packing_buffer=size) for size in (100, 0))
    batches = steps(packed, int(packed.steps_per_epoch))
    share = np.mean([batch.segments > 0 for batch in batches])
    assert share >= 0.95 > 0.5 > next(apart.reports()).real_share
    assert next(packed.reports()).real_share == pytest.approx(share)
    assert Counter(marked(packed, batches)) == Counter(marked(apart, steps(apart, int(apart.steps_per_epoch))))


@pytest.mark.parametrize("attention", [{}, MLA], ids=["ordinary", "latent"])
def test_a_packed_record_has_the_logits_that_it_has_alone(tmp_path, attention):
    rows = []
    for texts in (["567", "89"], ["765", "89"], ["89"]):
        for split in ("train", "valid"):
            write(tmp_path / f"{split}.jsonl", [{"text": text} for text in texts])
        rows += steps(opened(tmp_path, packing_buffer=2, batch_size=1), 1)
    assert rows[0].targets[0, :5].tolist() == [*b"67", 256, *b"9", 256]
    batch = type(rows[0])(*(np.concatenate(leaves) for leaves in zip(*(row[:5] for row in rows), strict=True)))
    model = build(tiny_config(attention, {"model.layers": 1}, vocab_size=257))
    packed, edited, alone = logits(model, randomized(model), batch)
    assert_close([packed[3:5], edited[3:5]], [alone[:2], alone[:2]])
