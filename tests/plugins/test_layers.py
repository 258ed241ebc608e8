"""Mistakes in a plug-in layer that would give wrong numbers and no error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lmc.extend import Mlp, OrdinaryAttention, Section, UserError, option, parameter, register
from lmc.model.parameters import bind, specs
from tests.support import as_batch, assert_close, build, logits, randomized, tiny_config

BATCH = as_batch([[3, 1, 4, 1]])


def model_with(kind, layer):
    register(kind, "mine")(layer)
    return build(tiny_config({f"model.{kind}": "mine", "model.layers": 1}))


def decode(params, model):
    bound, cache, pieces = bind(model, params), model.empty_cache(1, 4), []
    for start in (0, 2):
        hidden, cache, _ = bound(jax.tree.map(lambda x, at=start: x[:, at : at + 2], BATCH), cache)
        pieces.append(bound.logits(hidden))
    return jnp.concatenate(pieces, 1)


class FewerKeys(OrdinaryAttention):
    def attend(self, q, k, v, context, cache):
        return super().attend(q, k[:, :, :2], v[:, :, :2], context, cache)


class TwoMaps(OrdinaryAttention):
    def attend(self, q, k, v, context, cache):
        first, cache = super().attend(q, k, v, context, cache)
        second, cache = super().attend(q, -k, v, context, cache)
        return first - second, cache


class NoCache(OrdinaryAttention):
    def empty_cache(self, rows, length, dtype):
        return None


class UnusedEntry(OrdinaryAttention):
    def __init__(self, args):
        super().__init__(args)
        self.cached += (("gate", 1, 1),)


class GatedValues(UnusedEntry):
    def attend(self, q, k, v, context, cache):
        gate = q[:, :, :1, :1]
        if cache is not None:
            cache = self.remember(cache, context, key=k, value=v)
            cache = self.remember(cache, context, gate=gate)
            if context.cache_index is not None:
                k, v, gate = cache["key"], cache["value"], cache["gate"]
        return self.mix(q, k, v * gate, context), cache


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (FewerKeys, r"FewerKeys attends with heads and sizes \(\(4, 4\), \(2, 4\)"),
        (TwoMaps, "TwoMaps caches its key twice"),
        (NoCache, "mine does not fill its cache"),
        (UnusedEntry, "mine does not fill its cache"),
    ],
)
def test_a_layer_that_would_decode_wrongly_is_refused(plugin, layer, message):
    model = model_with("attention", layer)
    with pytest.raises(UserError, match=message):
        jax.eval_shape(lambda params: decode(params, model), randomized(model))


def test_a_layer_may_cache_more_than_keys_and_values(plugin):
    model = model_with("attention", GatedValues)
    params = randomized(model)
    assert_close(jax.jit(lambda params: decode(params, model))(params), logits(model, params, BATCH))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: parameter((2,), (None,), "gain", ("ones", 1.0)), "'ones' in place of one of: normal"),
        (lambda: parameter((2,), (None,), "weight", ("normal", 1.0)), "'weight' in place of one of: kernel"),
        (lambda: parameter((2,), ("head",), "gain", ("normal", 1.0)), "'head' in place of"),
        (lambda: parameter((2, 2), ("mlp",), "gain", ("normal", 1.0)), "a name for each axis"),
        (lambda: parameter((2, 2), (None, None), "kernel", ("normal", 1.0)), "needs its `inputs`"),
        (lambda: nnx.Param(np.ones(2)), r"layers\.0\.ffn\.extra must be made with"),
    ],
)
def test_a_mistake_in_a_parameter_is_named(plugin, make, message):
    class Layer(Mlp):
        def __init__(self, args):
            super().__init__(args)
            self.extra = make()

    with pytest.raises(UserError, match=message):
        specs(model_with("ffn", Layer))


def test_two_chosen_plug_ins_share_an_option_only_through_one_class(plugin):
    class Narrow(Section):
        rank: int = option(2, "Rank")

    class Wide(Section):
        rank: int = option(8, "Rank")

    register("attention", "narrow", Narrow)(OrdinaryAttention)
    register("ffn", "narrow", Narrow)(Mlp)
    register("ffn", "wide", Wide)(Mlp)
    assert tiny_config({"model.attention": "narrow", "model.ffn": "narrow"}).model.rank == 2
    assert tiny_config({"model.ffn": "wide"}).model.rank == 8
    with pytest.raises(UserError, match=r"Both narrow and wide have an option model\.rank"):
        tiny_config({"model.attention": "narrow", "model.ffn": "wide"})
