"""Facts about a model, found without compiling it: its parameters, and what a pass in training calls."""

from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from lmc.model import adapters, decoder, layers, sublayers
from lmc.model.kernels import choose_kernels
from lmc.model.parameters import bind, specs
from lmc.ops import attention as attention_ops
from lmc.ops import dropout, experts, stack
from lmc.ops.activations import ACTIVATIONS
from lmc.parallel.mesh import build_mesh, check_mesh
from tests.modalities import media_batch
from tests.options.cases import resolved
from tests.support import build, random_batch

KEYS = np.arange(16, dtype=np.uint32).reshape(8, 2)


@cache
def shapes(*words):
    return {name: spec.shape for name, spec in specs(build(resolved(*words))).items()}


@contextmanager
def watching():
    """Lists of what the model's operations are given, in the order of the calls."""
    seen = defaultdict(list)

    def watch(table, name, note):
        def watched(*args, original=table[name], **options):
            for fact, value in note(*args, **options).items():
                seen[fact].append(value)
            return original(*args, **options)

        patch.setitem(table, name, watched)

    def attending(q, k, v, mask, scale, dropout, **_):
        rate = dropout.rate if dropout else 0
        return {"query": q, "window": mask.window, "scale": scale, "attention dropout": rate, "type": q.dtype.name}

    with pytest.MonkeyPatch.context() as patch:
        # Under their own jit, like layers would be seen once, and their values could not be read outside.
        patch.setattr(stack, "jax", SimpleNamespace(**vars(jax) | {"jit": lambda function: function}))
        watch(vars(decoder), "dropout", lambda x, rate, key: {"embedded": x, "embedding dropout": rate})
        for module, site in ((dropout, "branch"), (layers, "lora"), (adapters, "houlsby")):
            watch(vars(module), "dropout", lambda x, rate, key, site=site: {f"{site} dropout": rate})
        watch(vars(sublayers), "attend", attending)
        watch(vars(sublayers), "rotate", lambda x, by, pairing: {"rotated": by.cos.shape[-1]})
        watch(vars(decoder), "rotation", lambda positions, rope, size, *_: {"rope bases": rope.base})
        for kind in ("layer", "rms"):
            watch(vars(layers), f"{kind}_norm", lambda *args, kind=kind: {"norm": kind, "eps": args[-1]})
        for name in ACTIVATIONS:
            watch(ACTIVATIONS, name, lambda x, name=name: {"activation": name})
        for name in attention_ops.KERNELS:
            watch(attention_ops.KERNELS, name, lambda q, *_, n=name, **__: {"kernel": n, "a device's query": q.shape})
        for name in experts.KERNELS:
            watch(experts.KERNELS, name, lambda *_, name=name: {"expert kernel": name})
        yield seen


def on_mesh(*words):
    """The config, its mesh, its model and a batch."""
    config = resolved(*words)
    check_mesh(config, mesh := build_mesh(config.mesh))
    model = build(config.model_copy(update={"compute": choose_kernels(config, mesh)}))
    kinds = [kind for kind in config.model.slot_tokens if kind != "video"]
    return config, mesh, model, media_batch(config.model, kinds) if kinds else random_batch()


def zeros(model):
    return {name: np.zeros(spec.shape, np.float32) for name, spec in specs(model).items()}


@cache
def calls(*words):
    _, mesh, model, batch = on_mesh(*words)
    with watching() as seen, jax.set_mesh(mesh):
        program = jax.make_jaxpr(lambda params, batch: bind(model, params)(batch, key=KEYS)[0])(zeros(model), batch)
    placed = [step for step in program.eqns if step.primitive.name == "sharding_constraint"]
    stream = (8, 8, 16)
    slices = [step.params["sharding"].shard_shape(stream) for step in placed if step.invars[0].aval.shape == stream]
    return dict(seen) | {"a device's least stream": min(slices, default=None), "program": str(program)}
