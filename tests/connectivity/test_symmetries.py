"""Each symmetry keeps the logits, and what only looks like one does not."""

from dataclasses import replace

import numpy as np
import pytest

from lmc.connectivity.alignment.catalogue import symmetries
from lmc.connectivity.alignment.plan import fold, make_plan
from lmc.connectivity.options import KINDS, Alignment
from lmc.errors import UserError
from lmc.symmetry.groups import Continuous, Gains, General, Length, Order, Orthogonal, Rotary, Scales, Signs
from lmc.symmetry.slots import Slot, Symmetry
from tests.connectivity.cases import CASES, gap, logits, model_of, planned, random_element, scrambled, two_runs

SAME, DIFFERENT = 2e-5, 2e-3
PART, FFN = "layers.0.attention", "layers.0.ffn"


@pytest.mark.parametrize("case", CASES)
def test_folding_and_a_random_element_of_each_symmetry_keep_the_logits(case):
    plan, weights = planned(case)
    expected = logits(model_of(case), two_runs(case)[0])
    assert gap(logits(plan.model, weights), expected) < SAME
    for symmetry in plan.symmetries:
        elements = [scrambled([symmetry], weights, seed) for seed in range(3)]
        assert any(gap(moved[name], weights[name] + 1e-9) > 0.1 for moved in elements for name in weights)
        for moved in elements:
            assert gap(logits(plan.model, moved), expected) < SAME, (symmetry.kind, symmetry.part)


@pytest.mark.parametrize("case", ["dense", "grouped"])
def test_the_residual_stream_is_reordered_as_stored(case):
    plan, weights = planned(case, symmetries=("residual-order",))
    assert plan.model is model_of(case) and plan.parameterization == "stored"
    assert [type(symmetry.group) for symmetry in plan.symmetries] == [Order, Signs][: 1 + (case == "grouped")]
    assert gap(logits(plan.model, scrambled(plan.symmetries, weights)), logits(plan.model, weights)) < SAME


@pytest.mark.parametrize("case", CASES)
def test_leaving_out_any_kind_of_symmetry_keeps_the_logits(case):
    """What is left out decides which norms are folded, whether the head is untied, and what becomes of sinusoids."""
    expected = logits(model_of(case), two_runs(case)[0])
    for without in [*((kind,) for kind in planned(case)[0].kinds), ("residual-rotation", "residual-order")]:
        plan, weights = planned(case, without=without)
        assert gap(logits(plan.model, scrambled(plan.symmetries, weights)), expected) < 5 * SAME, without


@pytest.mark.parametrize("case", ["rope", "mla", "lora"])
def test_every_generator_gives_a_symmetry(case):
    plan, weights = planned(case)
    moved, rng = weights, np.random.default_rng(0)
    for symmetry in plan.symmetries:
        if isinstance(symmetry.group, Continuous):
            shape = symmetry.group.generator_shape(symmetry.size)
            moved = symmetry.apply(moved, symmetry.group.near_identity(rng.normal(0, 0.5, (symmetry.count, *shape))))
    assert max(gap(moved[name], weights[name] + 1e-9) for name in weights) > 0.1
    assert gap(logits(plan.model, moved), logits(plan.model, weights)) < SAME


def test_the_cases_cover_every_kind():
    assert {symmetry.kind for case in CASES for symmetry in symmetries(model_of(case))} == set(KINDS)


def test_even_gains_on_queries_and_keys_allow_rotations_but_no_scales():
    runs = [
        run | {f"{PART}.{side}_norm.scale": np.full(8, 1.5, "f4") for side in ("query", "key")}
        for run in two_runs("qk_norm")
    ]
    plan = make_plan(model_of("qk_norm"), runs, Alignment(symmetries=("head-maps",)))
    _, turning, still = plan.symmetries
    assert (turning.group, still.group, plan.unaligned) == (Rotary("halves", rigid=True), Orthogonal(), [])
    expected = logits(plan.model, runs[0])
    assert gap(logits(plan.model, scrambled(plan.symmetries, runs[0])), expected) < SAME
    for false in (replace(turning, group=Rotary("halves")), replace(still, group=General())):
        assert gap(logits(plan.model, scrambled([false], runs[0])), expected) > DIFFERENT


def find(case, kind, group=object):
    """The last of a case's symmetries of this kind and group in its first layer, or in the stream."""
    layers = (None,) if kind.startswith("residual") else (0,)
    return [
        s for s in planned(case)[0].symmetries if s.kind == kind and isinstance(s.group, group) and s.layer in layers
    ][-1]


def regrouped(case, kind, true, false, **changes):
    return lambda weights: scrambled([replace(find(case, kind, true), group=false, **changes)], weights, seed=1)


def without_slot(case, kind, group, name):
    def change(weights):
        true = find(case, kind, group)
        return scrambled([replace(true, slots=tuple(slot for slot in true.slots if slot.name != name))], weights)

    return change


def add(name, value):
    return lambda weights: weights | {name: (weights[name] + value).astype("f4")}


def by_element(case, kind, true, element, **changes):
    return lambda weights: replace(find(case, kind, true), **changes).apply(weights, np.array(element))


def whole_head(weights):
    slots = tuple(slot._replace(span=slice(None)) for slot in find("rope", "head-maps", General).slots)
    return scrambled([Symmetry("", PART, General(), slots, 8, 4)], weights)


def scale_gate(weights):
    slots = (Slot(f"{FFN}.gate.kernel", 1), Slot(f"{FFN}.down.kernel", 0, -1))
    return scrambled([Symmetry("", FFN, Scales(), slots, 24)], weights)


def move_query_head(weights):
    slots = (Slot(f"{PART}.query.kernel", 1), Slot(f"{PART}.out.kernel", 0))
    return Symmetry("", PART, Order(), slots, 4).apply(weights, np.array([[0, 2, 1, 3]]))


def turn_each_head_apart(weights):
    """The key follows the first head, and cannot follow the others."""
    true, rng = find("mla", "head-maps", Rotary), np.random.default_rng(0)
    elements = random_element(true.group, rng, 4, true.size)
    queries, key = ([slot for slot in true.slots if slot.power == power] for power in (1, -1))
    weights = replace(true, slots=tuple(queries), count=4).apply(weights, elements)
    return replace(true, slots=tuple(key)).apply(weights, elements[:1])


def swap_shared_and_routed(weights):
    weights = dict(weights)
    for name in ("up", "down"):
        routed, shared = weights[f"{FFN}.experts.{name}.kernel"], weights[f"{FFN}.shared.{name}.kernel"]
        weights[f"{FFN}.experts.{name}.kernel"] = np.concatenate([shared[None], routed[1:]])
        weights[f"{FFN}.shared.{name}.kernel"] = routed[0]
    return weights


SHIFT = np.linspace(-0.5, 1, 16)[:, None]
FALSE = {
    "rescaling a GELU unit": ("dense", regrouped("dense", "units", Order, Scales())),
    "a negative factor on a ReLU unit": ("rope", regrouped("rope", "scales", Scales, Scales(signed=True))),
    "undoing a squared ReLU's factor once": ("moe", regrouped("moe", "scales", Scales, Scales(1))),
    "scaling the gate": ("grouped", scale_gate),
    "experts without their router": ("moe", without_slot("moe", "experts", Order, f"{FFN}.router.kernel")),
    "experts across their groups": ("moe", by_element("moe", "experts", Order, [[0, 2, 1, 3]])),
    "shifting a sigmoid router": ("mla", add(f"{FFN}.router.kernel", SHIFT)),
    "scaling a router": ("moe", lambda weights: add(f"{FFN}.router.kernel", weights[f"{FFN}.router.kernel"])(weights)),
    "swapping shared and routed experts": ("moe", swap_shared_and_routed),
    "a general map under RoPE": ("grouped", regrouped("grouped", "head-maps", Rotary, General())),
    "an orthogonal map under RoPE": ("grouped", regrouped("grouped", "head-maps", Rotary, Orthogonal())),
    "swapping frequencies": ("grouped", by_element("grouped", "head-maps", Rotary, [[1, 0, 3, 2]] * 2, group=Order())),
    "reflecting a pair": ("grouped", by_element("grouped", "head-maps", Rotary, [[1, 1, -1, 1]] * 2, group=Signs())),
    "the other pairing": ("grouped", regrouped("grouped", "head-maps", Rotary, Rotary("adjacent"))),
    "moving the key bias under RoPE": ("rope", add(f"{PART}.key.bias", 1)),
    "mixing rotated with unrotated values": ("rope", whole_head),
    "rotating under learned query gains": ("qk_norm", regrouped("qk_norm", "head-maps", Signs, Orthogonal())),
    "rotating clamped values": ("clamped", regrouped("clamped", "head-maps", Signs, Rotary("halves", rigid=True))),
    "heads without their gains": ("clamped", without_slot("clamped", "heads", Order, f"{PART}.query_norm.scale")),
    "heads without their sinks": ("sinks", without_slot("sinks", "heads", Order, f"{PART}.sinks")),
    "experts without their biases": ("sinks", without_slot("sinks", "experts", Order, f"{FFN}.experts.down.bias")),
    "a query head in another group": ("grouped", move_query_head),
    "a gain for each member of a rotary pair": ("qk_norm", lambda weights: _unpaired_gains(weights)),
    "a length for each head under one norm": (
        "clamped",
        regrouped("clamped", "norm-scales", Length, Length(), count=2),
    ),
    "a gain without the router": ("moe", without_slot("moe", "gains", Gains, f"{FFN}.router.kernel")),
    "rotating after the gains have moved": (
        "grouped",
        lambda weights: scrambled(planned("grouped")[0].symmetries[::-1], weights),
    ),
    "a general map on a latent": ("mla", regrouped("mla", "latents", Orthogonal, General())),
    "a rotary factor for each MLA head": ("mla", turn_each_head_apart),
    "residual signs under LayerNorm": ("dense", regrouped("dense", "residual-rotation", Orthogonal, Signs())),
    "any rotation under LayerNorm": ("dense", regrouped("dense", "residual-rotation", Orthogonal, Orthogonal())),
    "leaving the sinusoids behind": ("moe", without_slot("moe", "residual-rotation", Orthogonal, "positions.table")),
    "a general map in a Houlsby adapter": ("houlsby", regrouped("houlsby", "units", Order, General())),
    "one map for both LoRA factors": ("lora", lambda weights: _same_map(weights)),
}


def _unpaired_gains(weights):
    (true,) = [s for s in planned("qk_norm")[0].symmetries if s.kind == "gains" and s.group.pairing]
    return scrambled([replace(true, group=Gains())], weights)


def _same_map(weights):
    true = find("lora", "lora")
    return scrambled([replace(true, slots=tuple(slot._replace(power=1) for slot in true.slots))], weights)


@pytest.mark.parametrize("name", FALSE)
def test_a_false_symmetry_changes_the_logits(name):
    case, change = FALSE[name]
    plan, weights = planned(case)
    assert gap(logits(plan.model, change(weights)), logits(plan.model, weights)) > DIFFERENT


@pytest.mark.parametrize(("case", "kind"), [("mla", "latents"), ("grouped", "residual-rotation")])
def test_rotating_with_the_gains_unfolded_changes_the_logits(case, kind):
    plan, _ = planned(case)
    weights = plan.loosen(two_runs(case)[0])
    assert gap(logits(plan.model, scrambled([find(case, kind)], weights)), logits(plan.model, weights)) > DIFFERENT


def test_folding_the_final_gain_breaks_a_tie():
    plan, weights = planned("dense")
    tied = weights | {"head.table": weights["embed.table"]}
    assert gap(logits(plan.model, tied), logits(plan.model, weights)) > DIFFERENT


@pytest.mark.parametrize(
    ("case", "name", "shift"),
    [("moe", f"{FFN}.router.kernel", SHIFT), ("dense", f"{PART}.key.bias", 1), ("dense", f"{FFN}.down.kernel", 0.3)],
)
def test_shifts_that_need_no_alignment_keep_the_logits(case, name, shift):
    """They add a direction that no output sees, anywhere on a path."""
    plan, weights = planned(case)
    assert gap(logits(plan.model, add(name, shift)(weights)), logits(plan.model, weights)) < SAME


def test_a_zero_gain_under_a_bias_is_refused():
    weights = planned("dense")[1] | {"final_norm.scale": np.arange(16, dtype="f4")}
    with pytest.raises(UserError, match=r"final_norm has a gain of 0.*--without residual-rotation"):
        fold(weights, planned("dense")[0].norms)
