"""Scoring and decoding on a mesh give what one device does."""

import json

import jax
import numpy as np
import pytest

from lmc.data.loader import open_data
from lmc.inference.perplexity import evaluate
from lmc.model.parameters import bind
from tests.parallel.layouts import placed, trainer_on
from tests.support import MLA, MOE, as_batch, assert_close, logits, randomized

# A layer of grouped attention, and one of latent attention and experts.
MIXED = MOE | MLA | {"model.kv_heads": 2, "model.mla.layers": (1,), "model.moe.layers": (1,)}


def test_eleven_rows_of_unequal_length_score_alike_on_any_mesh_and_in_any_batches(tmp_path):
    chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": "ab" * n}] for n in range(1, 12)]
    (tmp_path / "valid.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    run = {"data.dataset": "chat", "data.path": str(tmp_path / "valid.jsonl"), "data.length": 48}
    run |= {"model.layers": 1, "model.vocab_size": 257}

    def score(layout, rows):
        trainer = trainer_on(layout, run)
        data = open_data(trainer.config.data, 0, splits=["valid"], whole_file=True)
        return evaluate(trainer.model, placed(trainer), data, "valid", trainer.mesh, rows, trainer.objective)

    wanted = score("", 2)
    assert wanted.tokens >= 11 * 12
    for found in (score("data context tensor", 4), score("fsdp=8", 16)):
        assert (found.tokens, found.loss) == (wanted.tokens, pytest.approx(wanted.loss, rel=1e-5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ("fsdp context tensor sequence", 4),
        pytest.param("data stage expert", 8, marks=pytest.mark.full),
        pytest.param("expert context tensor", 1, marks=pytest.mark.full),
    ],
)
def test_a_sharded_model_decodes_from_a_sharded_cache(layout, rows):
    trainer, batch = trainer_on(layout, MIXED), as_batch(np.random.default_rng(0).integers(0, 37, (rows, 8)))
    model, params = trainer.model, placed(trainer)

    @jax.jit
    def extend(params, tokens, cache):
        bound = bind(model, params)
        hidden, cache, _ = bound(tokens, cache or model.empty_cache(rows, 8))
        return bound.logits(hidden), cache

    with jax.set_mesh(trainer.mesh):
        first, cache = extend(params, jax.tree.map(lambda x: x[:, :4], batch), None)
        second, cache = extend(params, jax.tree.map(lambda x: x[:, 4:5], batch), cache)
    assert_close(np.concatenate([first, second], 1), logits(model, randomized(model), batch)[:, :5])
    keys = cache.layers[0]["key"]
    assert keys.addressable_shards[0].data.size <= keys.size // (2 if rows == 1 else 4)
