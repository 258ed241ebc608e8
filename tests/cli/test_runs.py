"""lmc runs and lmc plot, on copies of one run that are edited to differ."""

import csv
import fcntl
import io
import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

from lmc.training.curves import Layout, draw_curves
from lmc.training.summary import summarise
from lmc.weights.checkpoints import Checkpoint
from lmc.weights.storage import locate
from tests.runs import contents, metrics

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def variant(tiny_run, tmp_path):
    def make(name, options=(), score=None, notes=None):
        folder = shutil.copytree(tiny_run, tmp_path / name)
        (folder / "history.jsonl").unlink()
        tree = yaml.safe_load((folder / "config.yaml").read_text())
        for option, value in dict(options).items():
            section, _, key = option.rpartition(".")
            (tree[section] if section else tree)[key] = value
        (folder / "config.yaml").write_text(yaml.safe_dump(tree))
        last = Checkpoint.open(locate(folder / "checkpoints/12"))
        replace(last, score=score or last.score, notes=last.notes if notes is None else notes).write_manifest()
        return folder

    return make


def listed(command, *folders):
    status, out, err = command("runs", *folders, "--json")
    assert status == 0, err
    return {Path(run["path"]).name: run for run in json.loads(out)}


def test_only_seeds_on_the_same_data_are_averaged(command, variant, tiny_run, tmp_path):
    for name, seed, loss in (("a", 0, 1.0), ("copy", 0, 1.0), ("b", 1, 1.1), ("deep/er/c", 2, 1.5)):
        variant(name, {"seed": seed}, loss)
    variant("other-data", {"seed": 3}, 0.5, {"data": "another"})
    variant("other-option", {"run.sample_prompt": "=1+1"}, 0.7)
    runs, last = listed(command, tmp_path, tmp_path / "a"), metrics(tiny_run)[-1]
    assert (runs["c"]["seeds"], runs["c"]["mean"], runs["c"]["std"]) == pytest.approx(
        (3, 1.2, statistics.stdev([1, 1.1, 1.5]))
    )
    assert [runs[name]["mean"] for name in ("other-data", "other-option")] == [0.5, 0.7]
    assert runs["b"]["options"] == {"run.sample_prompt": None, "seed": 1} and runs["b"]["seconds"] > 0
    assert [runs["b"][key] for key in ("step", "best_loss", "tokens", "flops")] == [12, 1.1, 12 * 8 * 16, last["flops"]]
    rows = list(csv.DictReader(io.StringIO(command("runs", tmp_path, "--csv").out)))
    assert len(rows) == 6 and rows[-1]["run.sample_prompt"] == "'=1+1"
    assert "#1    3      1.2000          0.2646" in command("runs", tmp_path).out


def test_each_run_has_its_status_and_none_hides_another(command, variant, tmp_path):
    variant("finished", {"optim.name": "absent_plug_in", "optim.its_option": 0.5})
    variant("stopped", {"optim.steps": 20})
    variant("weights", notes={"base": None})
    with open(variant("diverged", {"optim.steps": 20}) / "metrics.jsonl", "a") as file:
        file.write('{"step": 14, "loss": null}\n{"step": 1')
    (variant("failed") / "failure.json").write_text('{"status": "failed", "error": "No \\u001b room."}')
    (variant("damaged-config") / "config.yaml").write_text("seed: [")
    for manifest in variant("damaged-checkpoint").glob("checkpoints/*/checkpoint.json"):
        manifest.write_text("[]")
    (tmp_path / "loop").symlink_to(tmp_path)
    with open(variant("running") / ".lock") as lock:
        before = contents(tmp_path / "running")
        fcntl.flock(lock, fcntl.LOCK_EX)
        runs, table = listed(command, tmp_path), command("runs", tmp_path).out
    assert len(runs) == 8 and all(run["status"] == name.partition("-")[0] for name, run in runs.items()), runs
    assert "12/20" in table and r"failed: No \x1b room." in table and contents(tmp_path / "running") == before
    assert command("runs", tmp_path / "missing").status == 2


def test_resuming_from_its_folder_does_not_make_every_option_a_given_one(variant):
    lines = [
        {"step": 0, "options": {"seed": 0}, "changed": {}},
        {"step": 4, "options": {"seed": 0, "optim.steps": 12, "optim.beta1": 0.9}, "changed": {"optim.steps": [4, 12]}},
    ]
    folder = variant("a")
    (folder / "history.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert summarise(locate(folder)).given == {"seed", "optim.steps"}


def test_released_runs_are_listed_without_jax(variant):
    program = "import sys; from lmc.cli.main import main; main(sys.argv[1:]); assert 'jax' not in sys.modules"
    pairs = variant("pairs", {"objective.name": "dpo", "objective.beta": 0.2})
    done = subprocess.run([sys.executable, "-c", program, "runs", FIXTURES, pairs, "--json"], capture_output=True)
    assert done.returncode == 0, done.stderr
    runs = {Path(run["path"]).name: run for run in json.loads(done.stdout)}
    assert {run["status"] for run in runs.values()} == {"finished"} and runs["language"]["options"][
        "data.holdout"
    ] == "tail"
    assert runs["language"]["best_loss"] == metrics(FIXTURES / "language")[-1]["eval_loss"]


def test_a_plot_says_what_differs(command, variant, tiny_run, tmp_path, monkeypatch):
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), savefig(self, *a, **k)))
    for name, decay in (("a", 0.0), ("b", 0.1), ("c=1", 0.2)):
        variant(name, {"optim.weight_decay": decay})
    flags = "--metric", "eval_loss", "--x=tokens", "--log-x", "--log-y"
    assert command("plot", tmp_path, *flags, f"--out={tmp_path}/a.pdf").status == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    [panel], [legend] = figures[0].axes, figures[0].legends
    labels = [text.get_text().strip() for text in legend.texts]
    assert labels == ["a: optim.weight_decay=0.0", "b: optim.weight_decay=0.1", "optim.weight_decay=0.2"]
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")
    assert panel.lines[0].get_xydata().tolist() == [[x["tokens"], x["eval_loss"]] for x in metrics(tiny_run)[1::2]]
    draw_curves({"": [{"step": 5, "loss": 2.0}, {"step": 50, "loss": 1.0}]}, Layout(log_x=True))
    ticks = {label.get_text() for label in figures[1].axes[0].get_xticklabels(which="both")}
    assert ticks >= {"5", "10", "20", "50"} and not any("times" in tick for tick in ticks)
    status, _, err = command("plot", tmp_path, "--metric=grad")
    assert status == 2 and "grad_norm, learning_rate, loss" in err
