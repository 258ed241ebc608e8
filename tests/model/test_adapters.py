import jax
import numpy as np
import pytest

from lmc.errors import UserError
from lmc.model.adapters import check_dropout, is_adapter
from lmc.model.layers import Linear
from lmc.model.parameters import ONES, ZEROS, bind, initialize, parameter, specs
from lmc.ops.dropout import row_keys
from tests.support import LLAMA, MLA, MOE, assert_close, build, logits, random_batch, randomized, tiny_config

# A latent-attention layer with experts, then a grouped-query layer with a dense MLP.
BASE = LLAMA | MLA | MOE | {"model.mla.layers": [0], "model.moe.layers": [0], "model.bias": True}
ADAPTERS = {
    "houlsby": {"kind": "houlsby", "rank": 3},
    "linear": {"kind": "houlsby", "rank": 3, "type": "linear_adapter", "norm_position": "post"},
    "ia3": {"kind": "ia3"},
    "lora": {"kind": "lora", "rank": 2, "targets": ["attention", "ffn"]},
    "fused": {"kind": "lora", "rank": 2, "targets": ["qkv", "kv"]},
}


def adapted(options, base=BASE):
    return build(tiny_config(base, {"init.base": "base"}, {f"adapter.{key}": value for key, value in options.items()}))


def own(model):
    return {name: spec for name, spec in specs(model).items() if is_adapter(name)}


@pytest.fixture(scope="module")
def base_logits():
    model = build(tiny_config(BASE))
    return logits(model, randomized(model), random_batch())


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_fresh_adapter_changes_no_logit_and_a_trained_one_does(name, base_logits):
    model = adapted(ADAPTERS[name])
    trained = randomized(model)
    fresh = trained | jax.device_get(initialize(own(model), 0))
    assert specs(model).keys() - own(model).keys() == specs(build(tiny_config(BASE))).keys()
    assert_close(logits(model, fresh, random_batch()), base_logits, 1e-6)
    assert np.abs(logits(model, trained, random_batch()) - base_logits).max() > 1e-2


@pytest.mark.parametrize("position", ["pre", "post", "none"])
def test_houlsby_equals_its_definition(position):
    """With attention's value fixed by its bias, the whole block takes a few lines."""
    options = {"model.layers": 1, "model.activation": "relu", "model.positions": "rope"}
    model = adapted({"kind": "houlsby", "rank": 3, "norm_position": position}, options)
    params, batch = randomized(model), random_batch()
    params["layers.0.attention.value.kernel"] *= 0
    p = {name.removeprefix("layers.0."): value.astype(float) for name, value in params.items()}

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p[f"{name}.scale"] + p[f"{name}.bias"]

    def adapter(x, name):
        low = (norm(x, f"{name}.norm") if position == "pre" else x) @ p[f"{name}.down.kernel"]
        y = (low / (1 + np.exp(-low))) @ p[f"{name}.up.kernel"]
        return norm(y, f"{name}.norm") if position == "post" else y

    a = np.tensordot(p["attention.value.bias"], p["attention.out.kernel"], 2)
    h = p["embed.table"][batch.tokens] + a + adapter(a, "attention_adapter") + p["attention.out.bias"]
    m = np.maximum(norm(h, "ffn_norm") @ p["ffn.up.kernel"] + p["ffn.up.bias"], 0) @ p["ffn.down.kernel"]
    y = h + m + adapter(m, "ffn_adapter") + p["ffn.down.bias"]
    real = batch.segments > 0
    assert_close(logits(model, params, batch)[real], (norm(y, "final_norm") @ p["embed.table"].T)[real])
    assert sum(np.prod(spec.shape) for spec in own(model).values()) == 2 * (2 * 16 * 3 + 32 * (position != "none"))


@pytest.mark.parametrize(
    ("options", "down", "up"),
    [
        ({}, (2 / 384) ** 0.5, 0),
        ({"column_init": "normal", "row_init": "xavier"}, 0.2, (2 / 384) ** 0.5),
        ({"type": "linear_adapter"}, (3 * 256) ** -0.5, 0),
        ({"type": "linear_adapter", "norm_position": "post"}, (3 * 256) ** -0.5, (3 * 128) ** -0.5),
    ],
)
def test_houlsby_starts_as_in_nemo(options, down, up):
    params = initialize(own(adapted({"kind": "houlsby", "rank": 128} | options, {"model.width": 256})), 0)
    deviations = [np.std(np.asarray(params[f"layers.0.ffn_adapter.{name}.kernel"])) for name in ("down", "up")]
    assert deviations == pytest.approx([down, up], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["houlsby", "lora"])
def test_adapter_dropout_acts_in_training_only(kind):
    model = adapted({"kind": kind, "dropout": 0.5}, {"model.dropout": 0, "model.layers": 1})
    batch = jax.tree.map(lambda x: x[[0, 0]], random_batch())
    first, second = logits(model, randomized(model), batch, row_keys(0, 0, np.arange(2)))
    assert np.abs(first - second).max() > 1e-2
    assert_close(*logits(model, randomized(model), batch))


def test_ia3_scales_the_bias_too():
    linear = Linear(((None, 1),), ((None, 1),), ZEROS, bias=True)
    linear.ia3 = parameter((1,), (None,), "gain", ONES)
    bound = bind(linear, {"kernel": np.ones((1, 1)), "bias": np.ones(1), "ia3": np.array([2.0])})
    assert bound(np.ones(1)).item() == (bound.matrix() + bound.offset()).item() == 4


def test_lora_is_scaled_by_alpha_over_rank():
    model = adapted({"kind": "lora", "rank": 2, "alpha": 3, "targets": ["up"]}, {})
    p = {name.removeprefix("layers.0.ffn.up."): value for name, value in randomized(model).items()}
    mlp, x = bind(model, randomized(model)).layers[0].ffn, np.eye(16, dtype="f4")
    assert_close([mlp.up.project(x), mlp.up.matrix()], [p["kernel"] + 1.5 * p["lora_a"] @ p["lora_b"]] * 2)


def test_adapters_go_where_they_are_asked():
    assert {name: spec.shape for name, spec in own(adapted({"kind": "ia3"})).items()} == {
        "layers.0.attention.key.ia3": (4, 6),
        "layers.0.attention.value.ia3": (4, 5),
        "layers.0.ffn.experts.down.ia3": (4, 24),
        "layers.0.ffn.shared.down.ia3": (24,),
        "layers.1.attention.key.ia3": (2, 4),
        "layers.1.attention.value.ia3": (2, 4),
        "layers.1.ffn.down.ia3": (24,),
    }
    assert set(own(adapted({"kind": "lora", "layers": [1], "targets": ["qkv"]}))) == {
        f"layers.1.attention.{name}" for name in ("lora_a", "query.lora_b", "key.lora_b", "value.lora_b")
    }
    assert all(name.startswith("layers.0.") for name in own(adapted({"kind": "houlsby", "layers": [0]})))


def test_one_misspelt_target_is_an_error():
    with pytest.raises(UserError, match=r"'valeu' matches nothing. Did you mean value"):
        adapted({"kind": "lora", "targets": ["query", "valeu"]})


def test_tables_and_routers_are_adapted_only_by_name():
    def modules(*targets):
        return {name.rpartition(".")[0] for name in own(adapted({"kind": "lora", "targets": targets}))}

    assert modules("embed", "head", "router") == {"embed", "head", "layers.0.ffn.router"}
    assert not modules("*") & modules("embed", "head", "router")


@pytest.mark.parametrize("target", ["experts.up", "router", "head"])
def test_dropout_is_refused_where_an_update_is_folded_in(target):
    model = adapted({"kind": "lora", "targets": ["query", target], "dropout": 0.1})
    with pytest.raises(UserError, match=f"adapter.dropout cannot apply to .*{target}"):
        check_dropout(model.adapter, specs(model), tied=False)


def test_dora_gives_each_output_its_magnitude():
    model = adapted({"kind": "dora", "rank": 2, "alpha": 3, "targets": ["up"]}, {})
    p = {name.removeprefix("layers.0.ffn.up."): value for name, value in randomized(model).items()}
    mlp, x = bind(model, randomized(model)).layers[0].ffn, np.eye(16, dtype="f4")
    direction = p["kernel"] + 1.5 * p["lora_a"] @ p["lora_b"]
    expected = p["lora_magnitude"] * direction / np.linalg.norm(direction, axis=0)
    assert_close([mlp.up.project(x), mlp.up.matrix()], [expected] * 2)
