"""lmc merge and lmc.merge on untrained models with experts: what is written, and what is held on the way."""

import json
import os
import tempfile
import weakref

import jax
import numpy as np
import pytest

import lmc
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.merging.streaming import Spilled
from lmc.data.tokenizers import BYTES
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from lmc.weights.run_folder import write_run
from tests.data.samples import write
from tests.support import build, randomized, tiny_config

FIRST, LAST = (f"layers.{layer}.ffn.experts.up.kernel" for layer in (0, 1))
ROUTERS = {f"layers.{layer}.ffn.router.kernel" for layer in (0, 1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("parents")
    write(root / "text/train.txt", "the cat sat on a mat. " * 99)
    write(root / "text/valid.txt", "a cat sat on the mat. " * 9)
    data = {"data.dataset": "text", "data.path": str(root / "text")}
    config = tiny_config({"model.moe.experts": 4, "model.positions": "learned"}, data, vocab_size=256)
    for seed, name in enumerate("abc"):
        write_run(root / name, config, BYTES, jax.device_put(randomized(build(config), seed)))
    return root


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture
def merged(command, tmp_path_factory):
    """The JSON, and the weights."""

    def run(line):
        out = tmp_path_factory.mktemp("merged")
        status, text, err = command("merge", *line.split(), f"--out={out}", "--batches=1", "--json")
        assert status == 0, err
        return json.loads(text), weights(out)

    return run


def weights(run):
    return jax.device_get(load_weights(open_model(str(run)))[1])


def test_weights_and_densities_follow_depth_and_names(merged):
    a, b, c = map(weights, "abc")
    report, mixed = merged("a b --align none --weights 1:0 0:1 --weights-for attention 1 3")
    assert [parent["weight"] for parent in report["parents"]] == [[1, 0], [0, 1]]
    for name, share in {"embed.table": 0, FIRST: 0, LAST: 1, "layers.0.attention.key.kernel": 0.75}.items():
        np.testing.assert_allclose(mixed[name], (1 - share) * a[name] + share * b[name], atol=1e-6)

    _, dare = merged("a --base c --method dare --weights -1:2 --density 1 --density-for experts 0.25:0.5")
    for name, density, weight in (("embed.table", 1, -1), (FIRST, 0.25, -1), (LAST, 0.5, 2)):
        kept = dare[name] != c[name]
        assert kept.mean() == pytest.approx(density, abs=0.04)
        np.testing.assert_allclose(
            (dare[name] - c[name])[kept], (a[name] - c[name])[kept] * weight / density, atol=1e-5
        )


@pytest.mark.parametrize(("scale", "warned"), [(50, True), (0.01, False)])
def test_too_large_a_change_to_a_base_gets_advice_on_the_scale(command, tmp_path, scale, warned):
    flags = f"a b --base c --method task --scale {scale} --batches 1".split()
    status, _, err = command("merge", *flags, f"--out={tmp_path}")
    assert status == 0 and ("worse than each parent. Try a lower --scale." in err) == warned


def test_a_sublayer_that_is_taken_from_one_model_gets_no_gains_that_its_norm_would_not_undo(merged):
    report, mixed = merged("a b --layers 0 --without experts units --weights-for ffn 0 1")
    assert report["symmetries"] == ["heads", "head-maps"]
    np.testing.assert_allclose(mixed[FIRST], weights("b")[FIRST], atol=1e-6)


def test_dare_with_ties_elects_among_what_its_seed_keeps(merged):
    base = weights("c")[FIRST]
    line = "a b --base c --method"
    ways = ("dare --seed 1", "dare-ties --seed 1", "dare-ties")
    summed, elected, other = (merged(f"{line} {way}")[1][FIRST] - base for way in ways)
    np.testing.assert_array_equal(np.sign(elected), np.sign(summed))
    assert not np.allclose(elected, summed) and np.mean((other == 0) != (elected == 0)) > 0.3


@pytest.mark.slow
def test_fitted_routers_route_more_as_the_parents_do(merged, monkeypatch):
    monkeypatch.setattr("lmc.connectivity.merging.routers.TOKENS", 512)
    plain, before = merged("a b --align none --weights 3 1")
    report, after = merged("a b --align none --weights 3 1 --fit-routers")
    routers = report["routers"]
    assert {name for name in before if not np.array_equal(before[name], after[name])} == ROUTERS
    assert (routers["loss_before"], routers["loss_after"]) == (plain["loss"], report["loss"])
    assert routers["agreement_before"] < routers["agreement_after"] < 1 and plain["routers"] is None
    np.testing.assert_equal(merged("a b --align none --weights 3 1 --fit-routers --data.eval_batch_size 1")[1], after)

    report, same = merged("a a --align none --fit-routers")
    assert report["routers"]["agreement_before"] == report["routers"]["agreement_after"] == 1
    np.testing.assert_equal(same, weights("a"))


@pytest.mark.slow
def test_products_are_written_as_a_model_with_wider_heads(merged):
    flags = {"symmetries": "heads", "parameterization": "products", "batches": 1}
    report, mixed = merged("a b --parameterization products --symmetries heads --weights 3 1")
    name = "layers.0.attention.value.kernel"
    assert mixed[name].shape[-1] == 2 * weights("a")[name].shape[-1]
    on_path = lmc.connect(["a", "b"], points=5, **flags)["aligned_curve"][1]
    reopened = lmc.merge([report["out"]] * 2, f"{report['out']}-again", align="none", batches=1)
    assert [report["loss"], reopened["loss"]] == pytest.approx([on_path] * 2, abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        {"method": "dare-ties", "base": "c"},
        pytest.param({"symmetries": "units", "fit_routers": True}, marks=pytest.mark.slow),
        pytest.param({"method": "ties", "base": "c", "align": "weights", "layers": 0}, marks=pytest.mark.slow),
    ],
)
def test_no_more_models_are_alive_among_many_than_among_few(flags, tmp_path, monkeypatch):
    saved, seen, counts = [weights(name) for name in "abc"], [], []

    def watched(model):
        seen.append(weakref.ref(model[FIRST]))
        counts.append(len({id(ref()) for ref in seen if ref() is not None}))
        return model

    read, write = Spilled.__getitem__, Spilled._write
    monkeypatch.setattr(ComparedModels, "weights", lambda _, index: watched(jax.tree.map(np.array, saved[index % 3])))
    monkeypatch.setattr(
        Spilled, "__getitem__", lambda self, at: watched(read(self, at)) if at != slice(1, None) else read(self, at)
    )
    monkeypatch.setattr(Spilled, "_write", lambda self, model: write(self, watched(model)))
    monkeypatch.setattr("lmc.connectivity.merging.routers.TOKENS", 64)
    most = []
    for count in (4, 9):
        lmc.merge(["a"] * count, tmp_path / str(count), batches=1, **flags)
        most.append(max(counts))
        seen.clear(), counts.clear()
    assert most[1] == most[0] <= 6


def test_aligned_models_wait_beside_the_result_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    folders, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: folders.append(str(dir)) or make(dir=dir))
    monkeypatch.setattr("lmc.connectivity.alignment.align.check_unchanged", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lmc.merge(["a", "b"], tmp_path / "new/out", symmetries="heads", batches=1)
    assert set(folders) == {str(tmp_path)} and not os.listdir(tmp_path)


def test_python_merges_models_with_their_edits(tmp_path):
    edited = lmc.load_model("b", {"mesh.data": 1})
    edited.params[FIRST] *= 0
    out = tmp_path / "out"
    report = lmc.merge(["a", edited], out, align="none", weights=[(3, 1), 1], weights_for={"embed": [1, 0]}, batches=1)
    a, mixed = weights("a"), weights(out)
    np.testing.assert_allclose(mixed[FIRST], 0.75 * a[FIRST], atol=1e-6)
    np.testing.assert_array_equal(mixed["embed.table"], a["embed.table"])
    assert report["out"] == str(out) and report["parents"][1]["model"].endswith("edited")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"weights_for": {"atention": [1, 2]}}, "Did you mean attention"),
        ({"weights": ["1:0", "1:0"]}, "Every model has a weight of 0 in"),
        ({"weights": [1, "0:0"]}, "b has a weight of 0 in every array"),
        ({"method": "task", "base": "c", "weights": [-1, 0], "fit_routers": True}, "no model to follow"),
        ({"method": "dares"}, "Did you mean dare"),
        ({"split": "train"}, "--split takes valid, test"),
        ({"batches": 0}, "--batches needs"),
    ],
)
def test_what_cannot_be_merged_is_refused(flags, message, tmp_path):
    with pytest.raises(lmc.UserError, match=message):
        lmc.merge(["a", "b"], tmp_path / "out", align="none", **flags)
    assert not os.listdir(tmp_path)


def test_a_dense_model_has_no_routers_to_fit(tiny_run, command, tmp_path):
    status, _, err = command("merge", tiny_run, tiny_run, "--fit-routers", f"--out={tmp_path / 'out'}")
    assert status == 2 and "no routed experts" in err
