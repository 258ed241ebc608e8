"""Tiny models, weights and batches for equivalence tests."""

import argparse
import zlib

import jax
import numpy as np

from lmc.batch import Batch
from lmc.config import Config
from lmc.config.flags import parse_flags
from lmc.config.loading import FIELDS, read_options
from lmc.config.merging import merge
from lmc.config.resolve import resolve
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind, specs

VOCAB = 37
TINY = {
    "model.layers": 2,
    "model.heads": 4,
    "model.width": 16,
    "model.ffn_width": 24,
    "data.batch_size": 8,
    "data.length": 8,
    "optim.steps": 10,
    "optim.warmup_steps": 0,
}
MOE = {"model.moe.experts": 4, "model.moe.top_k": 2, "model.moe.balance_loss": 0.1, "model.moe.bias_rate": 0.01}
MLA = {
    "model.mla.q_rank": 6,
    "model.mla.kv_rank": 8,
    "model.mla.nope_size": 6,
    "model.mla.rope_size": 4,
    "model.mla.value_size": 5,
}
LLAMA = {
    "model.positions": "rope",
    "model.rope.pairing": "halves",
    "model.norm": "rms",
    "model.gated_mlp": True,
    "model.activation": "silu",
    "model.kv_heads": 2,
    "model.bias": False,
    "model.tie_embeddings": False,
}


def load_config(argv):
    """The config that some files and flags describe."""
    parser = argparse.ArgumentParser("lmc train")
    parser.add_argument("files", nargs="*")
    args, flags = parse_flags(parser, argv, FIELDS)
    return merge([*map(read_options, args.files), flags])


def tiny_config(*changes, vocab_size=VOCAB):
    """A resolved config: TINY, then each dict of dotted options in turn."""
    options = dict(TINY)
    for change in changes:
        options |= change
    return resolve(Config().replace(options), vocab_size=vocab_size, steps_per_epoch=None, accelerator=False)


def build(config):
    return Decoder(config.model, config.adapter, config.compute, config.mesh.microbatches)


def randomized(model, seed=0):
    """NumPy weights in which nothing is 0 or 1, since those hide errors. Each depends on its name and the seed."""
    params = {}
    for name, spec in specs(model).items():
        noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(spec.shape)
        params[name] = (noise * (0.02 if spec.role == "buffer" else 0.2) + (spec.role == "gain")).astype(np.float32)
    return params


def as_batch(tokens, segments=None, positions=None):
    """Rows of ids, each trained to predict the next."""
    tokens = np.asarray(tokens, np.int32)
    segments = np.ones_like(tokens) if segments is None else np.asarray(segments, np.int32)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape) if positions is None else positions
    weights = (segments > 0).astype(np.float32)
    return Batch(tokens, np.roll(tokens, -1, 1), weights, np.asarray(positions, np.int32), segments)


def random_batch(rows=8, length=8, vocab_size=VOCAB, seed=0):
    """Rows of two packed documents and some padding, with unequal numbers of targets."""
    rng, index = np.random.default_rng(seed), np.arange(length)
    cut, end = rng.integers(1, length - 2, (rows, 1)), rng.integers(length - 2, length + 1, (rows, 1))
    segments = np.where(index < cut, 1, np.where(index < end, 2, 0))
    batch = as_batch(rng.integers(0, vocab_size, (rows, length)), segments, np.where(index < cut, index, index - cut))
    return batch._replace(weights=batch.weights * (rng.random((rows, length)) < 0.8))


def logits(model, params, batch, key=None):
    def forward(params, batch, key):
        bound = bind(model, params)
        return bound.logits(bound(batch, key=key)[0])

    return np.asarray(jax.jit(forward)(params, batch, key))


def assert_close(actual, expected, tolerance=1e-5):
    """Trees agree to `tolerance`, relative to the largest value in `expected`."""
    size = max(float(np.abs(leaf).max()) for leaf in jax.tree.leaves(expected))
    assert size > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size), actual, expected)
