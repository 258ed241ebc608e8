"""lmc study: which runs it has, what it refuses, and its forks. test_commands.py trains the other studies."""

import csv
import json
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import lmc
from lmc.cli.main import main
from lmc.cli.study import parse
from lmc.connectivity.options import Alignment
from tests.runs import TINY


def design(*words):
    return parse(["--out=out", *map(str, words)])[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seeds=1", "at least 2"),
        ("--studies=dense --num-routed-experts=2", "none of the --studies has moe"),
        ("--num-routed-experts=0", "needs experts"),
        ("--run-dir=x", "run.dir does not apply"),
        ("--lmc-layer-indices=7", "layer 7"),
        ("--studies=dense --lmc-layer-indices=1", "that redraw layers"),
        ("--studies=dense --finetune-steps=9", "that redraw layers"),
        ("--align=weights --refine-steps=9", "needs --align learned"),
        ("--forks 0 1500", "too late"),
        ("--forks 5 5", "twice"),
        ("--variant ../up dropout=0.1", "a name for its folder"),
        ("--variant dropout=0.1", "a name for its folder"),
        ("--variant dense dropout=0.1", "is taken"),
        ("--variant a dropout", "not KEY=VALUE"),
        ("--variant a dropuot=0.1", "--variant a: Unknown option"),
        ("--variant a dropout=2", "Study a: "),
        ("--variant a seed=1", "seed does not apply"),
        ("--variant a init.base=moe-layer", "a study of whole models"),
    ],
)
def test_a_study_refuses_bad_flags_before_training(words, message, tmp_path, capsys):
    assert main(["study", f"--out={tmp_path / 'out'}", *words.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_recipe_with_rope_keeps_its_rotary_options_in_every_study():
    assert design("shakespeare", "--studies=dense").run("dense", 0).model.rope.base == 15


def test_a_study_s_flags_reach_its_runs_and_its_measurements():
    words = ["--out=out", "--studies=moe-mla-layer", "--finetune-steps=70", "--num-routed-experts=8", "--seed=4"]
    words += ["--align", "weights", "learned", "--parameterization=products", "--refine-steps=9", "--split=test"]
    chosen, request, _ = parse([*words, "--points=5", "--batches=all"])
    run, (base,) = chosen.run("moe-mla-layer", 1), chosen.frozen_base("moe-mla-layer")
    assert (run.run.dir, run.seed, run.optim.steps) == ("out/moe-mla-layer/seed6", 6, 70)
    assert (run.init.base, run.init.redraw, run.model.moe.experts) == (base.run.dir, "both", 8)
    assert run.model.mla.kv_rank == 16 and base.run.dir == "out/dense/seed4" and not base.model.moe.experts
    fits = [(each.method, each.parameterization, each.steps) for each in request.alignments]
    assert fits == [("weights", "products", Alignment.steps), ("learned", "products", 9)]
    assert (request.splits, request.points, request.batches) == (["test"], 5, None)


def test_variants_are_whole_models_or_redrawn_parts_of_one():
    words = "--num-routed-experts=4 --variant wide n_embd=96 max_step=50 --variant top lmc-layer-indices=1,2"
    mine = design(*words.split(), "init.redraw=attention", "init.base=wide")
    wide, top = mine.run("wide", 0), mine.run("top", 0)
    assert list(mine.chosen) == ["wide", "top"] and mine.frozen_base("top") == [wide]
    assert (wide.model.width, wide.model.moe.experts, wide.optim.steps, wide.init.base) == (96, 4, 50, None)
    assert (top.init.base, top.init.layers, top.init.redraw) == ("out/wide/seed0", (1, 2), "attention")


def test_a_run_lends_its_options_and_not_its_folder(tiny_run):
    parent = design(tiny_run, "--forks", 0, 4).parent("base")
    assert (parent.model.width, parent.run.dir, parent.run.keep_steps) == (16, "out/forks/base/parent", (4,))
    redrawn = design(tiny_run, "--studies=moe-mla-layer").run("moe-mla-layer", 0)
    assert (redrawn.model.moe.experts, redrawn.model.mla.kv_rank) == (4, 16)


def test_a_signal_just_as_a_run_finishes_stops_the_study(tmp_path, monkeypatch):
    def train(config, trackers, stop, *_):
        stop()
        signal.raise_signal(signal.SIGTERM)
        return SimpleNamespace(signal=0, step=1)

    monkeypatch.setattr("lmc.training.run.train", train)
    assert main(["study", f"--out={tmp_path}"]) == 143


@pytest.mark.slow
def test_forks_share_their_start_and_are_connected_at_their_ends(command, tiny_text, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda *_, **__: b"")
    words = [*TINY, "--mesh.data=1", f"--data-path={tiny_text}", f"--out={tmp_path}", "--seeds=2", "--points=3"]
    words += ["--align=weights", "--parameterization=factors"]
    status, out, err = command("study", *words, "--forks", 9, 0, "--json")
    assert status == 0, err
    early, late = json.loads(out)
    assert [(each["fork_step"], each["step"]) for each in (early, late)] == [(0, 12), (9, 12)]

    def distance(step):
        a, b = (lmc.load_model(tmp_path / f"forks/base/step{step}/seed{seed}@12").params for seed in (1, 2))
        return np.linalg.norm(a["embed.table"] - b["embed.table"])

    assert 0 < distance(9) < distance(0) / 3
    rows = list(csv.DictReader((tmp_path / "forks.csv").read_text().splitlines()))
    assert [(row["fork_step"], float(row["naive_barrier"])) for row in rows][1] == ("9", late["naive_barrier"])
    assert (tmp_path / "forks.pdf").read_bytes().startswith(b"%PDF")
    status, _, err = command("study", *words, "--forks", 0, 5)
    assert status == 2 and "past step 5 without keeping it" in err
