"""lmc connect, lmc merge and lmc study, on runs that were really trained."""

import csv
import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import lmc
from lmc.cli.main import main
from lmc.connectivity import barriers, figure, measurement
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.options import Alignment
from lmc.connectivity.request import Request
from lmc.connectivity.study import measuring
from lmc.data.tokenizers import Vocabulary
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from lmc.weights.run_folder import write_run
from lmc.weights.source import BaseRef
from tests.runs import TINY, checksums, contents
from tests.support import randomized

FLAGS = [*TINY, "--mesh.data=1", "--position-embeddings=sinusoidal", "--dropout=0", "--max_step=40"]
FLAGS += ["--eval-frequency=40", "--save-frequency=40", "--logging-frequency=40", "--tokenizer=char"]
FLAGS += ["--run.keep_every=20"]
STUDY = ["--studies", "dense", "attention-layer", "--seeds=2", "--finetune-steps=10", "--align=weights", "--points=3"]


@pytest.fixture(scope="module", autouse=True)
def no_training_curves():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
        yield


@pytest.fixture(scope="module")
def experiment(tmp_path_factory, tiny_text):
    """Its folder and its arguments."""
    out = tmp_path_factory.mktemp("experiment")
    words = [*FLAGS, *STUDY, f"--data-path={tiny_text}", f"--out={out}", "--data.eval_batch_size=8"]
    assert main(["study", *words]) == 0
    return out, words


@pytest.fixture
def runs(experiment, tmp_path, monkeypatch):
    """Two whole runs, and two that retrained the first one's attention."""
    monkeypatch.chdir(tmp_path)
    return [
        experiment[0] / name
        for name in ("dense/seed0", "dense/seed1", "attention-layer/seed1", "attention-layer/seed2")
    ]


@pytest.fixture
def result(command):
    def run(*words):
        status, out, err = command(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figure, "_figure", lambda *_: {})


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def weights(run):
    return jax.device_get(load_weights(open_model(str(run)))[1])


def variant(run, folder, changes=None, tokenizer=None, seed=0):
    """An untrained run like `run`; with an adapter, on top of it."""
    source = open_model(str(run))
    config = source.config.replace(changes or {})
    params, like = randomized(Decoder(config.model, config.adapter), seed), None
    if config.adapter.kind:
        params = {name: value for name, value in params.items() if "lora" in name or name in config.optim.train}
        like = replace(source, base=BaseRef(source.name, source.step, source.fingerprint()), files=None)
    write_run(folder, config, tokenizer or source.tokenizer, jax.device_put(params), like)
    return folder


def test_a_study_freezes_its_base_and_writes_a_table_and_a_figure(experiment, runs):
    base, first, second = (weights(run) for run in (runs[0], *runs[2:]))
    for name in base:
        assert np.array_equal(first[name], base[name]) == (".attention." not in name), name
        assert np.array_equal(first[name], second[name]) == (".attention." not in name), name
    report = json.loads((experiment[0] / "dense/weights.json").read_text())
    table = (experiment[0] / "table.md").read_text().splitlines()
    products = json.loads((experiment[0] / "dense/weights-products.json").read_text())
    assert table[0].endswith("| Weights, factors | Weights, products |")
    assert table[2].endswith(f"| {products['aligned_barrier']:.3f} ({products['ratio']:.1%}) |")
    listed = [each["aligned_barrier"] for each in json.loads((experiment[0] / "table.json").read_text())]
    assert listed[:2] == [report["aligned_barrier"], products["aligned_barrier"]] and listed[0] != listed[1]
    assert [float(row["aligned_barrier"]) for row in rows_of(experiment[0] / "table.csv")] == listed
    assert not table[4] and f"| folded | {report['naive_barrier']:.3f} |" in table[2] and "| stored |" in table[3]
    assert (experiment[0] / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_study_resumes_and_repeats_only_what_is_missing(experiment, tmp_path, no_figures):
    out = shutil.copytree(experiment[0], tmp_path / "moved")
    shutil.rmtree(out / "dense/seed1")
    (out / "dense/weights.json").write_text("{")
    kept = (out / "dense/seed0/checkpoints/40/checkpoint.json", out / "attention-layer/weights.json")
    before = [path.stat().st_mtime_ns for path in kept]
    assert main(["study", *experiment[1], f"--out={out}"]) == 0
    assert [path.stat().st_mtime_ns for path in kept] == before
    assert checksums(out / "dense/seed1", 40) == checksums(experiment[0] / "dense/seed1", 40)
    assert (out / "table.md").read_text() == (experiment[0] / "table.md").read_text()


def test_a_saved_report_serves_only_the_same_weights_data_settings_and_version(runs, monkeypatch):
    def measured(refs=runs[:2], method="weights", **settings):
        request = Request([Alignment(method, steps=settings.pop("steps", 200))], **settings)
        return measuring.measure("study", list(map(str, refs)), request)[0]["number"]

    numbers = itertools.count()
    monkeypatch.setattr(measuring, "connect", lambda *_: [{"number": next(numbers)}])
    for other in ({"refs": runs[2:]}, {"points": 5}, {"refs": [f"{run}@20" for run in runs[:2]]}, {"steps": 5}):
        assert measured() == measured() != measured(**other), other
    first = measured()
    assert measured(method="learned") != measured(splits=["train"]) != measured() == first
    monkeypatch.setattr(measuring, "lmc_version", lambda: "99")
    assert measured() != first


def test_connect_lowers_the_barrier_between_the_losses_that_eval_reports(runs, result, tmp_path):
    report = result("connect", *runs[:2], "--points=5", "--batches=all")
    assert report == json.loads((tmp_path / "connectivity.json").read_text())
    assert (tmp_path / "connectivity.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "connectivity.pdf").read_bytes().startswith(b"%PDF")
    curves = rows_of(tmp_path / "connectivity.csv")
    assert [float(row["aligned_loss"]) for row in curves] == report["aligned_curve"]
    assert [float(row["naive_accuracy"]) for row in curves] == report["naive_accuracy_curve"]
    assert [float(row["ratio"]) for row in rows_of(tmp_path / "connectivity-barriers.csv")] == [report["ratio"]]
    assert report["align"] == "weights" and 0 <= report["aligned_barrier"] < 0.5 * report["naive_barrier"]
    assert report["t"] == [0, 0.25, 0.5, 0.75, 1] and report["pairs"][0]["parameterization"] == "folded"
    for run, end in zip(runs[:2], (0, -1), strict=True):
        scored = result("eval", run, "--mesh.data=1")
        assert report["tokens"] == scored["tokens"]
        for path in ("naive", "naive_folded", "aligned"):
            assert report[f"{path}_curve"][end] == pytest.approx(scored["loss"], abs=1e-5)


def test_several_runs_give_every_pair_from_one_compilation(runs, command, tmp_path, monkeypatch, no_figures):
    traces, real = [], measurement.bind
    monkeypatch.setattr(measurement, "bind", lambda *arrays: traces.append(1) or real(*arrays))
    status, out, _ = command("connect", runs[0], *runs[2:], "--points=3", "--data.eval_batch_size=3")
    assert status == 0 and len(traces) == 1
    report = json.loads((tmp_path / "connectivity.json").read_text())
    naive, ratios = ([pair[key] for pair in report["pairs"]] for key in ("naive_barrier", "ratio"))
    assert report["ratio_std"] == np.std(ratios, ddof=1) and f"± {report['ratio_std']:.1%}" in out
    assert len(set(naive)) == 3 and all(
        pair["symmetries"] == ["heads", "head-maps", "gains"] for pair in report["pairs"]
    )
    assert f"{np.mean(naive):.3f} ± {np.std(naive, ddof=1):.3f}" in out


def test_one_call_gives_what_a_call_for_each_combination_does(runs, command, tmp_path, monkeypatch, no_figures):
    fits, scored, align, score = [], [], barriers.align, barriers.mean_scores
    monkeypatch.setattr(barriers, "align", lambda plan, *rest: fits.append(plan.options.method) or align(plan, *rest))
    monkeypatch.setattr(barriers, "mean_scores", lambda *given: scored.append(1) or score(*given))
    words = ["--align", "weights", "activations", runs[2], "--split", "valid", "train", runs[3], "--points=3"]
    status, out, _ = command("connect", *words, "--parameterization", "factors", "products")
    assert status == 0 and fits == ["weights", "activations"] and len(scored) == (1 + 4) * 2 * 3
    assert "train targets, which the alignment may have seen" in out and out.count("may have seen") == 1

    report = json.loads((tmp_path / "connectivity.json").read_text())
    results = report.pop("results")
    assert report == results[0] and [each["held_out"] for each in results] == [True] * 4 + [False] * 4
    assert len({each["aligned_curve"][1] for each in results}) == 8
    alone = lmc.connect(runs[2:], align="activations", parameterization="products", split="train", points=3)
    for each in (alone, results[-1]):
        each["pairs"][0].pop("align_seconds")
        assert each["pairs"][0].pop("output_change") < 1e-5  # each is checked on a batch of its own first split
    assert alone.pop("results") and alone == results[-1]


def test_steps_connect_the_checkpoints_that_the_runs_share(runs, result, command):
    results = result("connect", "--steps", "all", *runs[:2], "--points=3")["results"]
    assert [each["step"] for each in results] == [20, 40]
    for each in results:
        alone = lmc.connect([f"{run}@{each['step']}" for run in runs[:2]], points=3)
        assert each["aligned_curve"] == alone["aligned_curve"]
    status, _, err = command("connect", *runs[:2], "--steps", 20, 30)
    assert status == 2 and "no checkpoint of step 30" in err and "has 20, 40" in err
    status, _, err = command("connect", runs[0], f"{runs[1]}@20", "--steps", 20)
    assert status == 2 and "@20 is not one" in err


def test_steps_are_found_in_a_run_whose_folder_is_called_checkpoints(runs, result, tmp_path):
    own = shutil.copytree(runs[0], tmp_path / "checkpoints")
    (pair,) = result("connect", own, f"{runs[1]}/checkpoints", "--steps", 20, "--points=3")["pairs"]
    assert (pair["a"], pair["b"]) == (f"{own}@20", f"{runs[1]}@20")


def test_accuracy_is_that_of_all_the_logits_however_they_are_cut(runs, monkeypatch):
    monkeypatch.setattr("lmc.ops.loss.CHUNK_LOGITS", 1), monkeypatch.setattr("lmc.ops.loss.MIN_CHUNK", 25)
    models = ComparedModels([str(runs[0])], {"data.eval_batch_size": 7}, "valid", None)
    (batch,), trained = models.batches, models.weights(0)
    logits = jax.jit(lambda params: (bound := bind(models.model, params)).logits(bound(batch)[0]))(trained)
    expected = np.average(np.argmax(logits, -1) == batch.targets, weights=batch.weights)
    assert 0.2 < expected == pytest.approx(measurement.mean_scores(models.model, trained, [batch]).accuracy)
    blank = jax.tree.map(np.zeros_like, trained)  # a tie is no prediction
    assert measurement.mean_scores(models.model, blank, [batch]).accuracy == 0


def test_python_connects_edited_models_and_writes_only_when_asked(runs, tmp_path, capsys, no_figures):
    model = lmc.load_model(runs[0], {"mesh.data": 1})
    model.params["layers.0.ffn.down.kernel"] *= 0
    report = lmc.connect([runs[0], model], points=3, batches="all")
    assert report["naive_curve"][0] < report["naive_curve"][2] == pytest.approx(lmc.evaluate(model)["loss"], abs=1e-5)
    assert report["pairs"][0]["b"].endswith("edited") and not capsys.readouterr().out and not list(tmp_path.iterdir())
    assert lmc.connect(runs[:2], points=3, out="asked") == json.loads(
        (tmp_path / "asked/connectivity.json").read_text()
    )
    for wrong in ({"points": 4}, {"align": "learnt"}, {"seed": 1}, {"batches": 0}, {"split": []}, {"steps": 20}):
        with pytest.raises(lmc.UserError, match=f"--{min(wrong)}"):
            lmc.connect([runs[0], model], **wrong)


def test_a_model_that_is_named_like_a_method_stays_a_model(runs, result, no_figures):
    shutil.copytree(runs[1], "learned")
    report = result("connect", "--align", "weights", "learned", runs[0], "--points=3")
    assert len(report["results"]) == 1 and report["pairs"][0]["a"] == "learned"


def test_a_run_has_no_barrier_to_itself_and_so_no_ratio(runs, result, no_figures):
    report = result("connect", runs[0], runs[0], "--points=3")
    assert (report["naive_barrier"], report["aligned_barrier"], report["ratio"]) == (0, 0, None)


@pytest.mark.slow
def test_a_merged_run_is_the_point_on_the_aligned_path_and_serves_every_command(runs, result, command, tiny_text):
    align = ("--align=activations", "--batches=all")
    merged = result("merge", *runs[:2], "--weights", 3, 1, "--out=merged", *align)
    curve = result("connect", *runs[:2], "--points=5", *align)["aligned_curve"]
    assert (merged["method"], merged["align"]) == ("average", "activations")
    losses = [merged["parents"][0]["loss"], merged["loss"], merged["parents"][1]["loss"]]
    assert losses == pytest.approx([curve[0], curve[1], curve[4]], abs=1e-5)
    assert result("eval", "merged", "--mesh.data=1")["loss"] == pytest.approx(merged["loss"], abs=1e-5)
    assert len(result("generate", "merged", "--prompt=the", "--max-new-tokens=4")["text"]) == 4
    assert command("export", "merged", "exported").status == 0
    data = ("--dataset=text", f"--data-path={tiny_text}", "--batch-size=8", "--mesh.data=1")
    assert command("train", "--init-from=merged", *data, "--max_step=2", "--run-dir=more").status == 0
    assert result("eval", "more", "--mesh.data=1")["loss"] == pytest.approx(merged["loss"], abs=0.05)


def test_each_method_writes_its_formula(runs, result, command):
    base, a, b = (weights(run) for run in (runs[0], *runs[2:]))
    name, tuned = "layers.0.attention.value.kernel", (*runs[2:], f"--base={runs[0]}")
    status, out, _ = command("merge", *tuned, "--method=task", "--weights", 1, -0.5, "--scale=2", "--out=task")
    assert status == 0 and [line.split()[1] for line in out.splitlines()] == ["weight", "1", "-0.5", "base", "merged"]
    np.testing.assert_allclose(weights("task")[name], 2 * a[name] - b[name], atol=1e-6)

    result("merge", *tuned, "--method=ties", "--density=0.1", "--out=ties")
    assert 0.1 <= np.mean(weights("ties")[name] != base[name]) <= 0.21

    result("merge", *runs[2:], "--method=slerp", "--align=none", "--out=slerp")
    factor = weights("slerp")[name] / (a[name] + b[name])
    assert factor.min() > 0.51 and np.ptp(factor) < 0.01


@pytest.mark.slow
def test_adapters_merge_into_an_adapter_on_their_base(runs, result, command):
    lora = {"adapter.kind": "lora", "adapter.rank": 2, "init.base": str(runs[0])}
    adapters = [variant(runs[0], f"lora{seed}", lora, seed=seed) for seed in (0, 1)]
    merged = result("merge", *adapters, "--out=merged")
    assert merged["symmetries"] == ["lora"] and open_model("merged").names == open_model("lora0").names
    assert result("eval", "merged", "--mesh.data=1")["loss"] == pytest.approx(merged["loss"], abs=1e-5)

    kernels = lora | {"optim.train": ("layers.0.ffn.up.kernel", "layers.0.ffn.down.kernel")}
    merged = result("merge", *(variant(runs[0], f"mlp{seed}", kernels, seed=seed) for seed in (0, 1)), "--out=mlp")
    assert open_model("mlp").names - open_model("mlp0").names == {"layers.0.ffn.up.bias"}  # frozen, but reordered
    assert result("eval", "mlp", "--mesh.data=1")["loss"] == pytest.approx(merged["loss"], abs=1e-5)

    status, _, err = command("merge", adapters[0], variant(runs[1], "elsewhere", lora), "--out=mixed")
    assert status == 2 and "differ in their base" in err


def test_runs_that_differ_in_architecture_or_vocabulary_are_refused_with_the_difference(runs, command):
    symbols = open_model(str(runs[0])).tokenizer.symbols
    others = {
        "model.activation is gelu_tanh and relu": variant(runs[0], "relu", {"model.activation": "relu"}),
        "token 0 of the vocabulary": variant(runs[0], "letters", tokenizer=Vocabulary("char", symbols[::-1])),
    }
    for message, other in others.items():
        status, _, err = command("connect", runs[0], other)
        assert status == 2 and message in err
    same = variant(runs[0], "same", {"model.dropout": 0.3, "model.kv_heads": 2})
    assert command("merge", runs[0], same, "--align=none", "--out=merged").status == 0


def test_merge_leaves_an_existing_run_alone(runs, command):
    before = contents(runs[0])
    status, _, err = command("merge", *runs[:2], f"--out={runs[0]}")
    assert status == 2 and "already holds a run" in err
    status, _, err = command("merge", *runs[:2], f"--out={runs[0] / 'config.yaml'}")
    assert status == 2 and "Give --out a folder" in err and contents(runs[0]) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("connect a", "at least two"),
        ("connect a b --points 4", "odd number"),
        ("connect a b --batches 0", "above 0"),
        ("connect a b --refine-steps 5", "needs --align learned"),
        ("connect a b --symmetries head", "Did you mean heads"),
        ("connect a b --align weights lerned", "invalid choice: 'lerned'"),
        ("connect a b --split valid valid", "names valid twice"),
        ("connect a b --steps all 4", "all alone"),
        ("connect a b --mesh.data 2", "does not apply"),
        ("merge a --out c", "at least two"),
        ("merge a b --out c --weights 1", "one number for each"),
        ("merge a b --out c --weights 1 -1", "above 0"),
        ("merge a b --out c --weights 1 nan", "finite"),
        ("merge a b d --out c --method slerp", "joins two"),
        ("merge a b --out c --method ties", "needs --base"),
        ("merge a b --out c --base d", "needs --method task or ties"),
        ("merge a b --out c --method ties --base d --density 2", "at most 1"),
        ("merge a b --out c --weights 1:x 1", "such as 1:0.5"),
        ("merge a b --out c --weights 1 -1:1", "can subtract"),
        ("merge a b --out c --weights 1 0", "above 0"),
        ("merge a b --out c --weights-for ffn 1", "--weights-for ffn needs one number for each"),
        ("merge a b --out c --density-for ffn 1", "needs --method ties or dare"),
        ("merge a b --out c --method dare --base d --density-for ffn 1:0", "at most 1; got 0"),
        ("merge a b --out c --seed 1", "--seed needs"),
        ("merge a b d --out c --parameterization products", "side by side"),
        ("merge a b --out c --parameterization products --weights 1:0 1", "side by side"),
        ("merge a b --out c --symmetries gains --method slerp", "needs --method average"),
        ("merge a b --out c --symmetries gains --weights-for ffn 1 2", "mixed in one ratio"),
        ("merge a b d --out c --symmetries gains", "two models, or --align learned"),
        ("merge a b --out c --align none --layers 0", "needs --align"),
    ],
)
def test_bad_flags_are_refused(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_help_needs_no_jax():
    script = "import sys; from lmc.cli.main import main; main(['connect', '-h']); main(['merge', '-h'])"
    script += "; main(['study', '--out=x', '--variant', 'a', 'seed=1'])"
    done = subprocess.run([sys.executable, "-c", f"{script}; assert 'jax' not in sys.modules"], capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b"residual-rotation") == 2
