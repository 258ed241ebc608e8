"""Layers that no family has, a plug-in's or lmc's own, leave in lmc's format and come back the same."""

import pytest

from lmc import plugins
from lmc.connectivity.compared_models import differences
from lmc.weights.huggingface.export import export
from tests.exports import in_memory, loaded
from tests.plugins.conftest import plugin  # noqa: F401
from tests.support import LLAMA, assert_close

# Its one parameter of its own is a scalar, and its option has the name of one of an adapter's.
SCALED = """
from lmc.extend import LlamaLike, OrdinaryAttention, Section, option, parameter, register

class Options(Section):
    output: float = option(1.0, "Multiplies the output")

@register("attention", "scaled", Options)
class Scaled(OrdinaryAttention):
    def __init__(self, args):
        super().__init__(args)
        self.factor, self.gain = args.options.output, parameter((), (), "gain", ("constant", 1.0))

    def __call__(self, x, context, cache):
        y, cache = super().__call__(x, context, cache)
        return y * self.factor * self.gain[...], cache
"""
FAMILY = """
@register("family", "scaled")
class ScaledFamily(LlamaLike):
    architecture = "ScaledForCausalLM"
    fixed = LlamaLike.fixed | {"attention": "scaled"}
    names = LlamaLike.names | {"layers.#.attention.gain": "model.layers.#.self_attn.gain"}
"""
PLUGGED = LLAMA | {"model.attention": "scaled"}


@pytest.fixture
def load(plugin):  # noqa: F811
    return lambda text: plugins.load(plugin(text).removeprefix("--plugin="))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (PLUGGED | {"model.output": 2.0}, "model.attention scaled"),
        (LLAMA | {"model.norm_placement": "both"}, "model.norm_placement both"),
        (
            LLAMA | {"model.window": 4, "model.window_layers": (1,), "model.window_rope_base": 9},
            "model.window_rope_base 9.0",
        ),
        (LLAMA | {"model.rope_layers": (0,), "model.qk_norm": True}, "model.rope_layers (0,)"),
    ],
)
def test_it_exports_natively_and_is_told_why(load, tmp_path, options, named):
    load(SCALED)
    source, params = in_memory(options)
    exported = export(source, tmp_path / "out")
    assert exported.format == "lmc" and named in exported.lacking
    model, found = loaded(tmp_path / "out")
    assert model.config.flat() == source.model.explicit().flat()
    assert_close(found, params, 0)


def test_a_plug_in_s_weights_are_never_reordered_to_suit_a_family(load, tmp_path):
    """Only ordinary attention is known to compute the same after that."""
    load(SCALED + FAMILY)
    assert export(in_memory(PLUGGED)[0], tmp_path / "halves").format == "transformers"
    adjacent = in_memory(PLUGGED, {"model.rope.pairing": "adjacent"})[0]
    assert export(adjacent, tmp_path / "adjacent")[1:] == ("lmc", ["model.rope.pairing adjacent"])


def test_models_that_differ_in_a_plug_in_s_option_are_not_compared(load):
    load(SCALED)
    a, b = in_memory(PLUGGED)[0], in_memory(PLUGGED, {"model.output": 2.0})[0]
    assert differences(a, b) == ["model.output is 1.0 and 2.0"]
