"""Tiny runs of the command line, in this process or in children that can be signalled and killed."""

import atexit
import importlib
import itertools
import json
import math
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
from multiprocessing import forkserver
from typing import NamedTuple

import pytest

# An epoch of `write_text` takes 7 steps, so the 12 steps cross its end. Dropout is on, by default.
TINY = """--dataset text --n_layer 1 --n_head 2 --n_embd 16 --n_inner 16 --tgt_len 16 --batch-size 8 --max_step 12
--warmup_step 2 --learning-rate 0.01 --logging-frequency 2 --eval-frequency 4 --save-frequency 4""".split()  # noqa: SIM905
TIMED = ("tokens_per_second", "data_wait", "mfu")
STEP, EVAL_BATCH = "lmc.training.loop.to_devices", "lmc.inference.perplexity.to_devices"  # each called once for one
TRAINERS = {}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def write_text(path, size=990, seed=0):
    words = random.Random(seed).choices(["the", "cat", "sat", "on", "a", "mat", "and", "slept.\n"], k=size)
    path.write_text(" ".join(words)[:size])
    return path


def metrics(folder):
    """The lines of metrics.jsonl, without what depends on the clock."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in TIMED} for line in lines]


def checkpoints(folder):
    return sorted((path.name for path in (folder / "checkpoints").iterdir()), key=lambda name: (len(name), name))


def checksums(folder, step=12):
    """Of every array in a checkpoint, so equal only if the weights and the optimiser's state are, bit for bit."""
    return json.loads((folder / f"checkpoints/{step}/checkpoint.json").read_text())["entries"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def before_call(function, action, patch=setattr):
    """Run `action` with the number of each call, counted from 1, of a function given by its full name."""
    module, _, name = function.rpartition(".")
    owner, calls = importlib.import_module(module), itertools.count(1)
    original = getattr(owner, name)

    def trapped(*args, **kwargs):
        action(next(calls))
        return original(*args, **kwargs)

    patch(owner, name, trapped)


def signal_at(function, call, number, patch=setattr):
    """Make this process signal itself just before that call."""
    before_call(function, lambda count: count == call and signal.raise_signal(number), patch)


def hang_at(function, call):
    before_call(function, lambda count: count == call and threading.Event().wait())


def minute_a_step(patch=setattr):
    """The clock by which runs save stands still, but for a minute at each step."""
    steps = []
    before_call(STEP, steps.append, patch)
    patch(importlib.import_module("lmc.training.interrupts"), "monotonic", lambda: 60.0 * len(steps))


def keep_all_checkpoints():
    importlib.import_module("lmc.weights.checkpoints").CheckpointWriter._needed = lambda self, checkpoint: True


def signal_in_a_slow_step(call):
    importlib.import_module("lmc.training.interrupts").SLOW_STEP_SECONDS = 0
    signal_at(STEP, call, signal.SIGTERM)


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "input.txt")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_text):
    """The folder of TINY, never interrupted. Copy it before changing it."""
    from lmc.cli.main import main

    folder = tmp_path_factory.mktemp("tiny") / "run"
    assert main(["train", *TINY, "--mesh.data=1", f"--data-path={tiny_text}", f"--run-dir={folder}"]) == 0
    return folder


@pytest.fixture
def command(capsys):
    from lmc.cli.main import main

    def run(*words):
        capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run


def trainer_with_shared_step(config, model, mesh, teacher=None):
    """Tracing is most of a tiny run's time, so runs that differ in nothing that the step reads trace it once."""
    from lmc.training.step import Trainer

    trainer = Trainer(config, model, mesh, teacher)
    sections = (
        config.model,
        config.adapter,
        model.compute,
        config.optim,
        config.objective.replace({"teacher": None}),
        config.mesh,
    )
    sections += (teacher.config, teacher.adapter) if teacher else ()
    key = *sections, config.data.batch_size, frozenset(trainer.abstract_state.trainable)
    first = TRAINERS.setdefault(key, trainer)
    trainer.step, trainer.model, trainer.teacher = first.step, first.model, first.teacher
    return trainer


@pytest.fixture
def train_tiny(command, tiny_text, monkeypatch):
    """Runs TINY on one device, with more flags on top. It draws no curves, which would double its time."""

    def run(folder, *flags):
        with monkeypatch.context() as patch:
            patch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
            if not any(str(flag).startswith("--plugin") for flag in flags):  # which may give a name a new meaning
                patch.setattr("lmc.training.run.Trainer", trainer_with_shared_step)
            place = [f"--run-dir={folder}"] if folder else []
            return command("train", *TINY, "--mesh.data=1", f"--data-path={tiny_text}", *place, *flags)

    return run


class Child:
    """A command in a process of its own, forked from a server that has done the slow imports.

    `trap` holds the arguments of `signal_at`, or is a function that the child calls first.
    """

    def __init__(self, words, output, devices=1, trap=None, environment=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lmc.training.run", "lmc.cli.progress", "orbax.checkpoint", "pytest"])
        self.output = output
        arguments = [str(word) for word in words], output, devices, trap, os.environ | (environment or {})
        self.process = context.Process(target=_be_child, args=arguments)
        self.process.start()

    def wait(self, patience=600):
        self.process.join(patience)
        assert self.process.exitcode is not None, self.output.with_suffix(".err").read_text()
        return Outcome(self.process.exitcode, *(self.output.with_suffix(end).read_text() for end in (".out", ".err")))


atexit.register(forkserver._forkserver._stop)  # once it is reaped, its children's CPU time counts as the suite's


def _be_child(words, output, devices, trap, environment):
    import jax

    from lmc.cli.main import main
    from lmc.training import interrupts, loop, trackers

    os.environ.update(environment)
    if config := sys.modules.get("fsspec.config"):  # it read the environment when the server imported it
        config.set_conf_env(config.conf)
    for descriptor, end in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output.with_suffix(end), os.O_WRONLY | os.O_CREAT), descriptor)
    jax.config.update("jax_num_cpu_devices", devices)
    trackers.draw_curves = lambda runs: b""
    interrupts.SLOW_STEP_SECONDS = math.inf  # or a busy machine would change the step at which a job stops
    loop.is_one_cpu = lambda mesh: False  # so that it queues steps, as an accelerator's host does
    if callable(trap):
        trap()
    elif trap:
        signal_at(*trap)
    status = main(words)
    sys.stdout.flush()
    atexit._run_exitfuncs()  # multiprocessing would skip them, and JAX leaves the job there
    sys.exit(status)


class Children:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *words, **options):
        self.started.append(Child(words, self.folder / str(len(self.started)), **options))
        return self.started[-1]

    def job(self, *words, traps=(None, None), extra=((), ()), **options):
        """The outcomes of one command on two hosts, each with its own `signal_at` and extra flags."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            peers = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2"]
        peers.append("--hosts.heartbeat_seconds=15")  # so that a killed host is soon missed
        hosts = [self.start(*words, *peers, f"--process-id={n}", *extra[n], trap=traps[n], **options) for n in (0, 1)]
        return [host.wait() for host in hosts]


@pytest.fixture
def children(tmp_path_factory):
    children = Children(tmp_path_factory.mktemp("output"))
    yield children
    for child in children.started:
        if child.process.is_alive():
            child.process.kill()
