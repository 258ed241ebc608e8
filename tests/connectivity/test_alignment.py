"""Matching undoes every symmetry, touches only what it is asked to, and is checked."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from lmc.connectivity.alignment.align import align
from lmc.connectivity.alignment.matching import _fit_shared, distance, fit, match
from lmc.connectivity.alignment.plan import make_plan
from lmc.connectivity.alignment.refinement import refine
from lmc.connectivity.barriers import barrier
from lmc.connectivity.measurement import capture, mean_loss
from lmc.connectivity.merge_methods import average
from lmc.connectivity.options import EXPERT_COSTS, Alignment
from lmc.errors import RunError, UserError
from lmc.model.decoder import shared_decoder
from lmc.symmetry.groups import General, Order, Orthogonal, Rotary, Scales, Signs
from tests.connectivity.cases import (
    ADAPTED,
    BATCH,
    CASES,
    gap,
    logits,
    model_of,
    planned,
    random_element,
    scrambled,
    two_runs,
)
from tests.support import random_batch, randomized, tiny_config

SAMPLE = [random_batch(seed=seed) for seed in range(4)]


def training(seed):
    return nullcontext(itertools.repeat(BATCH))


def path_barrier(model, a, b):
    """Of the loss against A's own predictions, which any other function raises."""
    truth = np.exp(log_softmax(logits(model, a), -1))
    points = (log_softmax(logits(model, average([a, b], [1 - t, t])), -1) for t in np.linspace(0, 1, 5))
    return barrier([-(truth * point).sum(-1).mean() for point in points])


def assert_comes_back(plan, a, b, matched):
    assert path_barrier(plan.model, a, b) > 1e-3
    assert path_barrier(plan.model, a, matched) < 1e-5
    assert gap(logits(plan.model, average([a, matched], [1, 1])), logits(plan.model, a)) < 1e-3


@pytest.mark.parametrize("case", CASES)
def test_a_scrambled_copy_aligns_back_by_its_weights(case):
    plan, a = planned(case)
    for seed in range(2):
        b = scrambled(plan.matched, a, seed)
        assert_comes_back(plan, a, b, match(plan.matched, a, b))


@pytest.mark.parametrize(
    "case", ["grouped", "post", *(pytest.param(case, marks=pytest.mark.slow) for case in ("mla", "sinks")), "houlsby"]
)
def test_a_scrambled_copy_aligns_back_by_its_activations(case):
    plan, a = planned(case)
    b = scrambled(plan.matched, a)
    matched = match(plan.matched, *(w | capture(plan.model, w, plan.symmetries, SAMPLE) for w in (a, b)))
    assert_comes_back(plan, a, b, {name: matched[name] for name in a})


@pytest.mark.parametrize("case", ["dense", "grouped"])
def test_a_reordered_residual_stream_aligns_back_as_stored(case):
    plan, a = planned(case, without=("residual-rotation",))
    b = scrambled(plan.matched, a)
    assert_comes_back(plan, a, b, match(plan.matched, a, b))


@pytest.mark.parametrize("cost", EXPERT_COSTS)
@pytest.mark.parametrize("case", ["moe", "mla"])
def test_each_cost_finds_the_experts(case, cost):
    plan, a = planned(case, expert_cost=cost, symmetries=("experts", "units", "scales"))
    b = scrambled(plan.matched, a, seed=3)
    assert gap(b["layers.0.ffn.router.kernel"], a["layers.0.ffn.router.kernel"]) > 0.1
    assert distance(a, match(plan.matched, a, b)) < 1e-6


def test_heads_with_huge_scores_are_compared_as_any_others():
    plan, a = planned("dense", symmetries=("heads",))
    b, heads = two_runs("dense")[1], plan.symmetries[0]
    names = [name for name in a if ".query." in name or ".key." in name]
    huge = [run | {name: run[name] * np.float32(1e6) for name in names} for run in (a, b)]
    np.testing.assert_allclose(heads.similarity(*huge), heads.similarity(a, b), atol=1e-5)


def test_the_gate_cost_ignores_a_shift_of_a_softmax_router():
    plan, a = planned("moe", expert_cost="gate", symmetries=("experts",))
    name, (experts,) = "layers.0.ffn.router.kernel", plan.symmetries
    np.testing.assert_allclose(experts.similarity(a, a | {name: a[name] + 3}), experts.similarity(a, a), atol=1e-5)


@pytest.mark.parametrize("case", ["dense", "mla"])
def test_matching_brings_unrelated_models_closer_and_leaves_a_model_on_itself(case):
    plan, a = planned(case)
    b = plan.fold(two_runs(case)[1])
    assert distance(a, match(plan.matched, a, b)) < 0.8 * distance(a, b)
    assert distance(a, match(plan.matched, a, a)) < 1e-6


@pytest.mark.parametrize(
    "group", [Order(2), Signs("halves"), Scales(signed=True), Rotary("adjacent"), Orthogonal(), General()], ids=repr
)
def test_each_group_fits_the_inverse_of_a_random_element(group):
    rng = np.random.default_rng(0)
    a, element = tuple(rng.standard_normal((2, 3, 40, 6))), random_element(group, rng, 3, 6)
    b = group.act(a[0], element, 1), group.act(a[1], element, -1)
    assert gap(b[0], a[0]) > 0.1
    assert gap(group.act(b[0], group.fit(a, b), 1), a[0]) < 1e-4


def test_grouped_assignment_is_the_best_of_all_that_keep_the_groups():
    similarity = np.random.default_rng(0).random((20, 6, 6))
    allowed = np.array(
        [p for p in itertools.permutations(range(6)) if all(p[i] // 2 == p[i + 1] // 2 for i in (0, 2, 4))]
    )
    for matrix, order in zip(similarity, Order(2).best(similarity), strict=True):
        assert order.tolist() == allowed[matrix[np.arange(6), allowed].sum(1).argmax()].tolist()


@pytest.mark.slow
def test_refinement_lowers_the_loss_between_models_and_keeps_their_function(monkeypatch):
    runs, losses, rematched = two_runs("grouped"), {}, []
    monkeypatch.setattr("lmc.connectivity.alignment.refinement.fit", lambda *args: rematched.append(1) or fit(*args))
    for method in ("weights", "learned"):
        options = Alignment(method, steps=30)
        plan = make_plan(model_of("grouped"), runs, options)
        a, b = align(plan, runs, training, BATCH).weights
        losses[method] = mean_loss(plan.model, average([a, b], [1, 1]), [BATCH])
    assert losses["learned"] < losses["weights"] - 0.05
    assert len(rematched) == 3  # the first gains, and the units after step 20 and after the last
    assert gap(logits(plan.model, b), logits(model_of("grouped"), runs[1])) < 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_refinement_that_diverges_keeps_its_start(monkeypatch):
    monkeypatch.setattr("lmc.connectivity.alignment.refinement.RATE", 1e30)
    plan, a = planned("grouped", method="learned", steps=8, without=("units",))
    b = match(plan.matched, a, plan.fold(two_runs("grouped")[1]))
    refined = refine(plan, a, b, itertools.repeat(BATCH), [BATCH])
    assert gap(refined["embed.table"], b["embed.table"]) < 1e-6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_refinement_that_diverges_starts_again_more_slowly(monkeypatch):
    for name, value in {"RATE": 1e3, "CHECK_EVERY": 5, "DIVERGED": 0.01}.items():
        monkeypatch.setattr(f"lmc.connectivity.alignment.refinement.{name}", value)
    plan, a = planned("grouped", method="learned", steps=80, without=("units", "gains"))
    b = match(plan.matched, a, plan.fold(two_runs("grouped")[1]))
    refined = refine(plan, a, b, itertools.repeat(BATCH), [BATCH], 0.5)
    before, after = (mean_loss(plan.model, average([a, end], [1, 1]), [BATCH]) for end in (b, refined))
    assert after < before - 0.05


@pytest.mark.parametrize("closer", ["weights", "activations"])
def test_refinement_starts_from_the_better_match(monkeypatch, closer):
    runs = two_runs("grouped")
    plan = make_plan(model_of("grouped"), runs, Alignment("learned"))
    ends = sorted(
        map(plan.fold, runs), key=lambda b: mean_loss(plan.model, average([plan.fold(runs[0]), b], [1, 1]), [BATCH])
    )
    captured, starts = lambda weights: "final_norm.output" in weights, []
    module = "lmc.connectivity.alignment.align"
    monkeypatch.setattr(f"{module}.match", lambda _, a, b: ends[captured(b) != (closer == "activations")])
    monkeypatch.setattr(f"{module}.refine", lambda plan, a, b, *_: starts.append(b) or plan.fold(runs[1]))
    align(plan, runs, training, BATCH)
    assert distance(starts[0], ends[0]) == 0


def test_gains_give_the_midpoint_the_length_of_its_ends():
    runs, name = two_runs("dense"), "layers.0.ffn.up.kernel"
    plan = make_plan(model_of("dense"), runs, Alignment(symmetries=("gains",)))
    runs = [run | {"layers.0.ffn_norm.scale": np.ones(16, "f4")} for run in runs]
    length = np.mean([np.linalg.norm(run[name]) for run in runs])
    assert np.linalg.norm(average(runs, [1, 1])[name]) < 0.75 * length
    middle = average(align(plan, runs, training, BATCH).weights, [1, 1])
    restored = middle[name] * middle["layers.0.ffn_norm.scale"][:, None]
    assert np.linalg.norm(restored) == pytest.approx(length, rel=0.05)


def test_a_large_vocabulary_does_not_outvote_the_layers():
    """The tables are noise, as the rows of unseen tokens are, so only the layers show how the stream was turned."""
    plan, a = planned("grouped", symmetries=("residual-rotation",))
    (stream,), rng, name = plan.symmetries, np.random.default_rng(0), "layers.0.ffn.up.kernel"
    a, b = (
        weights | {table: rng.normal(0, 0.2, (20_000, 16)).astype("f4") for table in ("embed.table", "head.table")}
        for weights in (a, scrambled([stream], a))
    )
    turned = stream.apply(b, _fit_shared(stream, a, b, False, False))
    assert np.linalg.norm(turned[name] - a[name]) < 0.4 * np.linalg.norm(a[name])


@pytest.mark.parametrize(("case", "linear"), [("qk_norm", "query"), ("mla", "kv_down")])
@pytest.mark.parametrize("factors", [(0, 1), (1, 1e-3), (1, 2)], ids=["zero", "tiny", "ordinary"])
def test_lengths_that_a_norm_s_epsilon_sees_are_left_unless_they_are_asked_for(case, linear, factors):
    runs = [
        {name: array * np.float32(factor if f".{linear}." in name else 1) for name, array in run.items()}
        for run, factor in zip(two_runs(case), factors, strict=True)
    ]
    aligned = align(make_plan(model_of(case), runs, Alignment()), runs, training, BATCH)
    assert gap(logits(aligned.plan.model, aligned.weights[1]), logits(model_of(case), runs[1])) < 1e-4
    report, small = aligned.plan.report(), min(factors) < 1
    assert "heads" in report["symmetries"] and ("norm-scales" not in report["symmetries"]) == small
    assert ["epsilon" in note for note in report["unaligned"]] == [True] * small
    if small:
        with pytest.raises(RunError, match="changed the model's outputs"):
            align(make_plan(model_of(case), runs, Alignment(symmetries=("norm-scales",))), runs, training, BATCH)


def test_three_scrambled_copies_average_to_the_original():
    plan, a = planned("grouped")
    runs = [a, scrambled(plan.matched, a, 1), scrambled(plan.matched, a, 2)]
    aligned = align(plan, runs, training, BATCH, shares=[1, 2, 3]).weights
    assert gap(logits(plan.model, average(aligned, [1, 2, 3])), logits(plan.model, a)) < 1e-3


def test_a_model_that_rounds_coarsely_is_held_to_its_own_rounding():
    """One large vector in every row of the head changes no probability, but float32 then holds few digits of each."""
    runs = [run | {"head.table": run["head.table"] + np.float32(2e4)} for run in two_runs("grouped")]
    plan = make_plan(model_of("grouped"), runs, Alignment())
    assert 5e-3 < align(plan, runs, training, BATCH).change < 0.1
    wrong = replace(
        plan, symmetries=[replace(s, group=Scales(degree=2)) for s in plan.symmetries if s.kind == "scales"]
    )
    with pytest.raises(RunError, match="changed the model's outputs"):
        align(wrong, runs, training, BATCH)


def test_an_alignment_that_changes_the_outputs_fails():
    plan, _ = planned("grouped", symmetries=("scales",))
    wrong = replace(plan, symmetries=[replace(plan.symmetries[0], group=Scales(degree=2))])
    with pytest.raises(RunError, match="changed the model's outputs"):
        align(wrong, two_runs("grouped"), training, BATCH)


def parts(plan):
    return {(symmetry.kind, symmetry.part) for symmetry in plan.symmetries}


def test_only_parts_that_differ_are_aligned_and_the_rest_stays_bit_for_bit():
    a, other = two_runs("dense")
    b = a | {name: other[name] for name in a if name.startswith("layers.1.attention.")}
    plan = make_plan(model_of("dense"), [a, b], Alignment())
    assert parts(plan) == {(kind, "layers.1.attention") for kind in ("heads", "head-maps", "gains")}
    assert plan.parameterization == "stored" and plan.model is model_of("dense")
    matched = match(plan.matched, a, plan.fold(b))
    assert all(matched[name] is a[name] for name in a if not name.startswith("layers.1.attention."))


def test_options_choose_symmetries_and_layers():
    assert parts(planned("dense", layers=(1,), without=("head-maps",))[0]) == {
        ("heads", "layers.1.attention"),
        ("units", "layers.1.ffn"),
        ("gains", "layers.1.attention"),
        ("gains", "layers.1.ffn"),
    }
    plan, _ = planned("dense", layers=(0,), symmetries=("units", "residual-rotation"))
    assert parts(plan) == {("residual-rotation", "residual"), ("units", "layers.0.ffn")}
    assert plan.parameterization == "folded"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": (2,)}, "numbered 0 to 1"),
        ({"symmetries": ("experts",)}, "experts would change nothing"),
        ({"expert_cost": "gate"}, "no experts are being paired"),
        ({"method": "learned", "symmetries": ("heads", "residual-order")}, "cannot refine heads or residual-order"),
        ({"without": ("head_map",)}, "Did you mean head-maps"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        planned("dense", **options)


def test_parts_that_cannot_be_aligned_are_named():
    assert planned("qk_norm")[0].unaligned == []  # it has fewer symmetries, and all of them are used
    causes = {"qk_norm": "learned gains", "clamped": "values only change sign", "sinks": "keep their scale"}
    for case, cause in (causes | {"post": "stream is not rotated"}).items():
        (note,) = planned(case)[0].report()["left_alone"]
        assert cause in note
    assert planned("dense")[0].left_alone == []

    config = tiny_config(ADAPTED, {"adapter.kind": "ia3", "adapter.targets": ("key",)})
    model = shared_decoder(config.model, config.adapter)
    plan = make_plan(model, [randomized(model, seed) for seed in (0, 1)], Alignment())
    assert [note.partition(":")[0] for note in plan.unaligned] == ["residual", "layers.0.attention"]
    assert parts(plan) == {("units", "layers.0.ffn"), ("gains", "layers.0.ffn")}

    tower = {"kind": "siglip", "layers": 1, "width": 8, "heads": 2, "ffn_width": 8, "patch": 4}
    config = tiny_config(
        {f"model.image.encoder.{name}": value for name, value in tower.items()}, {"model.image.height": 8}
    )
    model = shared_decoder(config.model, config.adapter)
    plan = make_plan(model, [randomized(model, seed) for seed in (0, 1)], Alignment())
    assert [note.partition(":")[0] for note in plan.unaligned] == ["image", "residual"]
    assert plan.kinds == ["heads", "head-maps", "units", "gains"]
