"""Connecting and merging models whose layers come from a plug-in."""

import jax
import jax.numpy as jnp
import pytest

import lmc
from lmc.data.tokenizers import BYTES
from lmc.extend import FeedForward, Linear, Moe, Order, OrdinaryAttention, Slot, Symmetry, UserError, register
from lmc.weights.run_folder import write_run
from tests.data.samples import write
from tests.support import build, randomized, tiny_config

pytestmark = pytest.mark.slow
FEW = {"points": 3, "batches": 1}


class Bottleneck(FeedForward):
    def __init__(self, args):
        stream, hidden = (("embed", args.config.width),), (("mlp", 6),)
        self.up, self.down = Linear(stream, hidden, ("normal", 0.3)), Linear(hidden, stream, ("normal", 0.3))

    def __call__(self, x, context):
        return self.down(jax.nn.gelu(self.up(x)))

    def symmetries(self, place):
        slots = Slot(f"{place.part}.up.kernel", 1, source=place.source), Slot(f"{place.part}.down.kernel", 0, -1)
        return [Symmetry("units", place.part, Order(), slots, 6)]


class SizedValues(OrdinaryAttention):
    def attend(self, q, k, v, context, cache):
        return super().attend(q, k, v * 4 / v.shape[-1], context, cache)


class Soft(Moe):
    """Every expert sees every token, so there are no choices to observe."""

    def __call__(self, x, context):
        hidden = jax.nn.gelu(jnp.einsum("btd,edf->btef", x, self.experts.up.matrix()))
        return jnp.einsum(
            "btef,efd,bte->btd", hidden, self.experts.down.matrix(), jax.nn.softmax(self.router.logits(x))
        )


@pytest.fixture
def two_runs(plugin, tmp_path):
    def make(kind, layer, options=(), change=lambda a, b: b):
        register(kind, "mine")(layer)
        for split in ("train", "valid"):
            write(tmp_path / f"text/{split}.txt", "the cat sat on a mat. " * 9)
        data = {"data.dataset": "text", "data.path": str(tmp_path / "text")}
        config = tiny_config({f"model.{kind}": "mine", "model.layers": 1}, dict(options), data, vocab_size=256)
        a, b = (randomized(build(config), seed) for seed in (0, 1))
        for name, weights in (("a", a), ("b", change(a, b))):
            write_run(tmp_path / name, config, BYTES, jax.device_put(weights))
        return [tmp_path / "a", tmp_path / "b"]

    return make


def test_activations_undo_a_change_in_the_order_of_its_units(two_runs):
    up, down = "layers.0.ffn.up.kernel", "layers.0.ffn.down.kernel"
    runs = two_runs("ffn", Bottleneck, change=lambda a, _: a | {up: a[up][:, ::-1], down: a[down][::-1]})
    report = lmc.connect(runs, align="activations", **FEW)
    assert report["pairs"][0]["symmetries"] == ["units", "gains"]
    assert report["aligned_curve"] == pytest.approx([report["naive_curve"][0]] * 3, abs=1e-5)
    assert report["naive_curve"][1] != pytest.approx(report["naive_curve"][0], abs=1e-3)


def test_products_are_refused_where_wider_heads_compute_something_else(two_runs, tmp_path):
    runs = two_runs("attention", SizedValues)
    with pytest.raises(UserError, match="wider heads move the outputs"):
        lmc.connect(runs, parameterization="products", symmetries="heads", **FEW)
    with pytest.raises(UserError, match="wider heads move the outputs"):
        lmc.merge(runs, tmp_path / "out", parameterization="products", align="none", batches=1)


def test_experts_that_show_no_routing_are_connected_without_a_replay(two_runs, tmp_path):
    runs = two_runs("ffn", Soft, {"model.moe.experts": 2})
    assert lmc.connect(runs, symmetries="experts", **FEW)["routing"] is None
    with pytest.raises(UserError, match=r"ffn\.choices"):
        lmc.merge(runs, tmp_path / "out", align="none", fit_routers=True, batches=1)
