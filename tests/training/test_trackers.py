"""metrics.jsonl, the curves, W&B and TensorBoard."""

import json
import math
import os
import shutil
import signal
import struct
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from lmc.config import Config
from lmc.config.section import Section
from lmc.errors import RunError
from lmc.training import loop, metrics_file, trackers
from lmc.training.curves import drawn_part
from lmc.training.meter import Meter
from lmc.training.metrics_file import MetricsFile
from lmc.training.step_lines import read_lines
from lmc.weights.run_folder import RunFolder
from tests.runs import STEP, TINY, before_call, checksums, metrics, signal_at


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in, with the options and the lines of each run that was opened."""

    def init(**options):
        run = SimpleNamespace(options=options, lines=[], axes={}, finished=[])
        run.log, run.finish = run.lines.append, lambda: run.finished.append(True)
        run.define_metric = lambda names, step_metric: run.axes.update({names: step_metric})
        library.runs.append(run)
        return run

    library = SimpleNamespace(init=init, runs=[])
    monkeypatch.setitem(sys.modules, "wandb", library)
    return library


def test_wandb_keeps_one_run_and_its_replayed_steps_across_a_crash(train_tiny, wandb, tmp_path, monkeypatch):
    def crash(self, *arguments):
        if self.step == 8:
            raise RunError("crash")
        evaluate_and_save(self, *arguments)

    flags, evaluate_and_save = ["--wandb-group=g", f"--wandb-run-dir={tmp_path}/w"], loop.Loop._evaluate_and_save
    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_evaluate_and_save", crash)
        assert train_tiny(tmp_path / "run", *flags).status == 1
    assert train_tiny(tmp_path / "run", *flags).status == 0
    assert train_tiny(tmp_path / "run", *flags, "--fresh", "--max_step=2").status == 0
    first, second, fresh = wandb.runs
    assert first.options["id"] == second.options["id"] != fresh.options["id"]
    steps = [[line["step"] for line in run.lines if "loss" in line] for run in (first, second)]
    assert steps == [[2, 4, 6, 8], [6, 8, 10, 12]] and second.axes == {"*": "step"}
    assert second.lines[-1]["eval_loss"] == metrics(tmp_path / "run.old")[-1]["eval_loss"]
    assert (second.options["group"], second.options["config"]["model"]["width"]) == ("g", 16)
    assert first.finished and second.finished


def test_a_copied_run_gets_its_own_wandb_run_and_a_moved_one_does_not(train_tiny, tiny_run, wandb, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    ids = []
    for name, make in (("run", None), ("copy", shutil.copytree), ("link", os.symlink), ("moved", shutil.move)):
        if make:
            make(run, tmp_path / name)
        assert train_tiny(tmp_path / name, f"--wandb-run-dir={tmp_path}/w").status == 0
        ids.append(wandb.runs[-1].options["id"])
    assert ids[0] == ids[2] == ids[3] != ids[1]


def test_no_option_takes_a_folder_s_name_to_wandb():
    def filled(section):
        values = {name: filled(value) for name, value in section if isinstance(value, Section)}
        for name, field in type(section).model_fields.items():
            if "str" in str(field.annotation):
                values[name] = ("text:/secret/a=1",) if "tuple" in str(field.annotation) else "/secret/a"
        return section.model_copy(update=values)

    sent = flatten_tree(trackers._without_paths(filled(Config())))
    texts = {"run.sample_prompt", "data.question_system", "data.special_tokens", "data.field_map"}
    assert {name for name, value in sent.items() if "secret" in str(value)} == texts
    assert (sent["data.path"], sent["data.mixture"]) == ("a", ["a=1"])
    assert trackers._without_paths(Config().replace({"init.base": "org/model@abc"}))["init"]["base"] == "org/model@abc"


def flatten_tree(tree):
    return {f"{name}.{key}": value for name, part in tree.items() if name != "seed" for key, value in part.items()}


def test_a_tracker_that_fails_does_not_end_the_run(train_tiny, tiny_run, wandb, tmp_path):
    def init(**options):
        raise ConnectionError("no route")

    wandb.init = init
    status, _, err = train_tiny(tmp_path, f"--wandb-run-dir={tmp_path}/w")
    assert status == 0 and "WandB failed, and the run goes on without it: no route" in err
    assert checksums(tmp_path) == checksums(tiny_run)


def test_a_missing_tracker_library_is_named_at_once(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, _, err = train_tiny(tmp_path / "run", "--wandb")
    assert status == 2 and "pip install" in err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_real_wandb_and_tensorboard_take_the_leaders_numbers(children, tiny_text, tmp_path):
    pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    flags = [f"--data-path={tiny_text}", f"--run-dir={tmp_path}/run", f"--wandb-run-dir={tmp_path}", "--tensorboard"]
    private = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    leader, other = children.job("train", *TINY, *flags, "--mesh.fsdp=2", environment=private)
    assert (leader.status, other.status) == (0, 0) and "failed" not in leader.err, leader.err
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_bpc" in record.read_bytes()
    sent = b"".join(map(Path.read_bytes, [record, *record.parent.glob("files/*")]))
    assert not [place for place in (tmp_path, tiny_text.parent, Path.cwd(), sys.prefix) if os.fsencode(place) in sent]

    [file] = (tmp_path / "run/tensorboard").iterdir()
    rest, losses = file.read_bytes(), []
    while rest:  # a length, its checksum, an event and its checksum
        [size] = struct.unpack("<Q", rest[:8])
        event, rest = events.Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
        losses += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    assert losses == [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path / "run")]


def test_each_step_has_one_line_of_strict_json(tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.metrics.write_text('{"step": 1, "a": 1}\n\n[]\n{"step": 2, "a": 2}\n{"step": 3, "a": 3}\n{"step": 4, "')
        file = MetricsFile(folder, 2, folder.metrics)
        file.add(2, {"b": math.inf})
        file.add(3, {"a": [0.1, math.nan]})
        file.add(3, {"c": 3_000_000_001})
    lines = [json.loads(text, parse_constant=pytest.fail) for text in folder.metrics.read_text().splitlines()]
    expected = [{"step": 1, "a": 1}, {"step": 2, "a": 2, "b": None}, {"step": 3, "a": [0.1, None], "c": 3_000_000_001}]
    assert lines == read_lines(folder.metrics) == expected


def test_a_bucket_gets_the_lines_in_the_background_and_a_failed_upload_is_made_up_for(tmp_path, monkeypatch):
    def upload(path, content):
        uploads.append((threading.current_thread() is threading.main_thread(), content.count(b"\n")))
        if len(uploads) == 1:
            assert released.wait(60)
            raise ConnectionError("reset")

    uploads, released = [], threading.Event()
    with RunFolder(tmp_path) as folder:
        file = MetricsFile(folder, 0, folder.metrics)
        folder.metrics.unlink()  # nothing is downloaded
        for name, value in {"is_remote": lambda path: True, "write_file": upload, "UPLOAD_SECONDS": -1}.items():
            monkeypatch.setattr(metrics_file, name, value)
        file.add(1, {"a": 1})
        file.add(2, {"a": 2})  # while the first is still going up
        released.set()
        file.flush()
        file.flush()
    assert uploads == [(False, 1), (True, 2)]


@pytest.mark.parametrize(("layers", "listed"), [(4, True), (26, False)])
def test_a_line_sums_up_the_experts_and_lists_them_only_for_a_small_model(layers, listed):
    one, even = np.ones(()), np.full(64, 10.0)
    loads = {f"expert_load/{layer}": (even, even.sum()) for layer in range(layers)}
    loads["expert_load/2"] = (np.concatenate([[0, 0, 30], even[3:]]), even.sum())
    meter = Meter()
    meter.add(loads | {"skipped": (0 * one, one), "bad_steps": (0 * one, one)}, 0.0)
    line = meter.take()
    assert (line["expert_load_max"], line["expert_load_min"], line["experts_unused"]) == (3, 0, 2)
    assert [name for name in line if name.startswith("expert_load/")] == sorted(loads) * listed


def test_the_busiest_expert_is_drawn_from_the_lists_of_a_line_that_has_no_summary():
    line = {"step": 1, "expert_load/0": [0.5, 0.5], "expert_load/1": [0.25, 0.75]}
    line |= {"router_entropy/0": 0.6, "router_entropy/1": 0.4}
    assert drawn_part(line) == {"step": 1, "expert_load_max": 1.5, "router_entropy_min": 0.4}


def test_the_curves_of_a_resumed_run_are_kept_in_memory_and_equal_its_file(command, tiny_run, tmp_path, monkeypatch):
    folder, drawn, reads = shutil.copytree(tiny_run, tmp_path / "run"), [], []
    monkeypatch.setattr(trackers, "draw_curves", lambda runs: drawn.append(runs[""]) or b"")
    monkeypatch.setattr(trackers, "REDRAW_SECONDS", -1)
    before_call("lmc.training.trackers.read_lines", reads.append, monkeypatch.setattr)
    assert command("train", folder / "config.yaml", "--max_step=16").status == 0
    assert len(drawn) > 1 and reads == [1]
    assert drawn[-1] == [drawn_part(line) for line in read_lines(folder / "metrics.jsonl")]


def test_plot_draws_each_runs_own_numbers(command, tiny_run, tmp_path, monkeypatch):
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), savefig(self, *a, **k)))
    other = shutil.copytree(tiny_run, tmp_path / r"_$\odd$")
    (other / "metrics.jsonl").write_text('{"step": 1, "loss": 7.0}\n{"step": 2, "loss": null}\n')
    assert command("plot", tiny_run, other, f"--out={tmp_path}/a.PNG") == (0, f"{tmp_path}/a.PNG\n", "")
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    panel, lines = figures[0].axes[0], metrics(tiny_run)
    drawn = [list(curve.get_ydata()) for curve in panel.lines]
    assert drawn == [[line["loss"] for line in lines], [line["eval_loss"] for line in lines[1::2]], [7.0]]
    assert len(panel.get_legend().texts) == 3
    assert "has no metrics" in command("plot", tmp_path / "none").err


def test_a_terminal_gets_a_bar_and_its_cursor_back(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes any stream for a terminal
    monkeypatch.setenv("COLUMNS", "100")
    signal_at(STEP, 6, signal.SIGINT, monkeypatch.setattr)
    status, _, err = train_tiny(tmp_path)
    assert status == 130 and "━" in err and "6/12  epoch 0.86  loss " in err and "step 4: valid loss" in err
    assert "step 2/12" not in err and err.rindex("\x1b[?25h") > err.rindex("\x1b[?25l")
