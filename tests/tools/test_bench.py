import importlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from lmc.config.loading import read_options
from lmc.config.merging import merge
from lmc.data.prompts import Prompt
from lmc.errors import RunError
from lmc.inference.generation import Decoding
from lmc.inference.serving import Served
from lmc.model.accounting import count_parameters, flops_per_token
from lmc.model.parameters import bind
from tests.support import as_batch, assert_close, build, logits, randomized, tiny_config

TOOLS = Path(__file__).parents[2] / "tools"
ROWS = {"data.length": 32}
# Sides are pickled, so they must live in a module that a new process can import.
SIDES = """
import os
import threading

def write(clock, path, letter):
    while True:
        with open(path, "a") as file:
            file.write(letter)
        clock.tick(1)

def fail(clock):
    raise SystemExit(1)

def hang(clock):
    threading.Event().wait()

def note_gpu_settings(clock, path):
    with open(path, "a") as file:
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), file=file)
    while True:
        clock.tick(1)
"""


@pytest.fixture
def load(monkeypatch, tmp_path):
    (tmp_path / "toy_sides.py").write_text(SIDES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module


def test_sides_warm_up_and_then_take_turns(load, tmp_path):
    turns, log = load("benchmarks.turns"), tmp_path / "log"
    sides = [turns.Side(letter, partial(load("toy_sides").write, path=log, letter=letter)) for letter in "ab"]
    timings = turns.alternate(sides, rounds=2, seconds=0.02)
    assert log.read_text().startswith("aaabbba")
    assert "".join(letter for letter, _ in itertools.groupby(log.read_text())) == "ababab"
    assert [len(timing.rates) for timing in timings] == [2, 2]


def test_a_side_that_dies_is_named_and_the_others_are_ended(load, tmp_path):
    turns, toys, before = load("benchmarks.turns"), load("toy_sides"), multiprocessing.active_children()
    sound = turns.Side("sound", partial(toys.write, path=tmp_path / "log", letter="a"))
    with pytest.raises(RunError, match="'broken' ended early"):
        turns.alternate([sound, turns.Side("broken", toys.fail)], rounds=1, seconds=0)
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_side_that_hangs_is_ended(load):
    turns, before = load("benchmarks.turns"), multiprocessing.active_children()
    with pytest.raises(RunError, match=r"'stuck' was ended after 0\.1 s"):
        turns.alternate([turns.Side("stuck", load("toy_sides").hang)], rounds=1, seconds=0, timeout=0.1)
    assert set(multiprocessing.active_children()) <= set(before)


def test_sides_get_one_card_and_leave_its_memory_free_only_if_they_share_it(load, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    turns, log = load("benchmarks.turns"), tmp_path / "log"
    side = turns.Side("side", partial(load("toy_sides").note_gpu_settings, path=log))
    turns.alternate([side, side], rounds=1, seconds=0)
    turns.alternate([side], rounds=1, seconds=0)
    assert log.read_text().splitlines() == ["3 false", "3 false", "3 None"]


def test_large_workloads_run_their_sides_one_by_one_and_outlast_failures(load, monkeypatch, capsys, tmp_path):
    bench, turns, toys, log = load("bench"), load("benchmarks.turns"), load("toy_sides"), tmp_path / "log"
    a, b = (turns.Side(letter, partial(toys.write, path=log, letter=letter)) for letter in "ab")
    broken = turns.Side("broken", toys.fail)
    monkeypatch.setattr(bench, "find_gpu", lambda with_torch: "card")
    monkeypatch.setattr(bench.Bench, "peak_flops", 1.0)
    monkeypatch.setitem(bench.WORKLOADS, "gpt2-124m", lambda setting: setting.one_by_one(broken, b))
    monkeypatch.setitem(bench.WORKLOADS, "moe-small", lambda setting: setting.one_by_one(a, broken, b))

    assert bench.main(["gpt2-124m", "moe-small", "--rounds", "2", "--seconds", "0", "--json", "--peers"]) == 1
    assert log.read_text() == "aaaaabbbbb"
    out, err = capsys.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    assert [(row["workload"], row["gpu"], row["side"]) for row in rows] == [("moe-small", "card", n) for n in "ab"]
    assert [line.partition(" ended early")[0] for line in err.splitlines()] == [
        "error: gpt2-124m: The side 'broken'",
        "error: moe-small: The side 'broken'",
    ]


def test_device_memory_is_a_column_for_the_sides_that_have_any(load):
    turns, report = load("benchmarks.turns"), load("benchmarks.report")
    facts = {"first_step_seconds": 2.0, "peak_bytes": 1.5e9}
    ours = turns.Timing(turns.Side("ours", print), [100], facts | {"device_bytes": 12e9})
    loader = turns.Timing(turns.Side("loader", print), [400], facts)
    titles, _, *lines = report.table(report.compare([ours, loader], peak_flops=1)).splitlines()
    assert titles.endswith("| Peak memory, GB | Peak device memory, GB |")
    assert lines == ["| ours | 100 |  | 2.0 | 1.50 | 12.00 |", "| loader | 400 | 0.25 (0.25-0.25) | 2.0 | 1.50 |  |"]
    assert "device_gigabytes" not in report.compare([loader], peak_flops=1)[0]


def test_a_process_is_timed_to_its_end_or_to_a_line_and_a_failure_is_no_time(load, tmp_path):
    timed, mistake = load("benchmarks.start_up").timed, ["nonsense"]
    assert min(timed(["--help"], tmp_path)) > 0 and min(timed(mistake, tmp_path, until="error: ")) > 0
    for words, until in ((mistake, None), (["--help"], "step 1/")):
        with pytest.raises(RunError, match="ended with status"):
            timed(words, tmp_path, until)


def test_ratios_are_taken_round_by_round(load):
    turns, report = load("benchmarks.turns"), load("benchmarks.report")
    facts = {"first_step_seconds": 2.0, "peak_bytes": 1.5e9}
    ours = turns.Timing(turns.Side("ours", print), [100, 300, 200], facts | {"flops_per_token": 5})
    theirs = turns.Timing(turns.Side("theirs", print), [100, 100, 50], facts)
    assert report.table(report.compare([ours, theirs], peak_flops=2000)).splitlines()[2:] == [
        "| ours | 200 |  | 50% | 2.0 | 1.50 |",
        "| theirs | 100 | 3.00 (1.00-4.00) | 25% | 2.0 | 1.50 |",
    ]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["shakespeare"], "--data-path"),
        (["char", "--rounds", "0"], "--rounds"),
        (["chr"], "'char'"),
        (["gpu", "--timeout", "0"], "--timeout"),
        (["char", "--reduced", "--peers"], "only to gpt2-124m"),
        (["gpu", "--peers"], "need a GPU"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(load, capsys, monkeypatch, argv, cause):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="2"):
        load("bench").main(argv)
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parity
def test_the_real_loop_races_pytorch():
    command = [
        sys.executable,
        TOOLS / "bench.py",
        "char",
        "--peers",
        "eager",
        "--rounds",
        "1",
        "--seconds",
        "0",
        "--json",
    ]
    ours, theirs = map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines())
    assert (ours["side"], theirs["side"]) == ("lmc", "PyTorch eager")
    assert theirs["ratio"][0] == pytest.approx(ours["tokens_per_second"] / theirs["tokens_per_second"])


def large_options(large, name):
    return {"gpt2-124m": read_options("gpt2-124m"), "moe-small": large.MOE_SMALL, "decode-1b": large.LLAMA_1B}[name]


def abstract_model(options):
    return build(merge([{"model.max_positions": 2048}, options]))


@pytest.mark.parametrize(("name", "published"), [("gpt2-124m", 124_439_808), ("decode-1b", 1_235_814_400)])
def test_large_models_have_the_published_number_of_parameters(load, name, published):
    options = {"model.max_positions": 1024} | large_options(load("benchmarks.large"), name)
    assert count_parameters(abstract_model(options))[0] == published


def test_the_dense_twin_lacks_only_the_flops_of_the_routers(load):
    large = load("benchmarks.large")
    routed, dense = abstract_model(large.MOE_SMALL), abstract_model(large.dense_twin(large.MOE_SMALL))
    routers = routed.config.layers * routed.config.width * routed.config.moe.experts
    assert not dense.config.moe_layers
    assert flops_per_token(routed, 2048) - flops_per_token(dense, 2048) == 6 * routers


@pytest.mark.parametrize(("name", "vocabulary"), [("gpt2-124m", 50_257), ("moe-small", 32_768)])
def test_the_full_size_text_has_all_the_model_s_tokens(load, monkeypatch, tmp_path, name, vocabulary):
    bench = load("bench")
    monkeypatch.setattr(bench.Bench, "one_by_one", lambda *sides: [])
    bench.WORKLOADS[name](bench.Bench(tmp_path, ["eager"], rounds=1, seconds=0, data_path=None))
    [text] = tmp_path.glob("*/text.txt")
    assert len(set(text.read_text(encoding="utf-8"))) == vocabulary


def twin_weights(params, config, rows):
    """lmc's weights under the twin's names, with `rows` in each table of tokens."""

    def matrix(name):
        """PyTorch has the outputs first, and no axis for heads."""
        kernel = params[f"{name}.kernel"]
        if name.endswith("attention.out"):
            kernel = kernel.reshape(-1, config.width)
        elif ".attention." in name:
            kernel = kernel.reshape(config.width, -1)
        return kernel.swapaxes(-1, -2)

    weights = {}
    for name in ("embed", "head"):
        table = params.get(f"{name}.table", params["embed.table"])
        weights[f"{name}.weight"] = np.resize(table, (rows, config.width))  # padding that would show if it counted
    for name, value in params.items():
        if name == "positions.table" or "norm." in name:
            weights[name.replace(".table", ".weight").replace(".scale", ".weight")] = value

    first = ["gate", "up"] if config.gated_mlp else ["up"]
    joined = {"attention.qkv": ["attention.query", "attention.key", "attention.value"]}
    joined["attention.out"] = ["attention.out"]
    mlp = "ffn.shared" if config.moe.experts else "ffn"
    joined |= {f"{mlp}.up": [f"{mlp}.{part}" for part in first], f"{mlp}.down": [f"{mlp}.down"]}
    for number in range(config.layers):
        layer = f"layers.{number}."
        for name, parts in joined.items():
            weights[f"{layer}{name}.weight"] = np.concatenate([matrix(layer + part) for part in parts])
            if config.bias:
                biases = [params[f"{layer}{part}.bias"].ravel() for part in parts]
                weights[f"{layer}{name}.bias"] = np.concatenate(biases)
        if config.moe.experts:
            weights[f"{layer}ffn.router.weight"] = matrix(f"{layer}ffn.router")
            weights[f"{layer}ffn.up"] = matrix(f"{layer}ffn.experts.up")
            weights[f"{layer}ffn.down"] = matrix(f"{layer}ffn.experts.down")
    return weights


def twins(load, name):
    """A reduced workload's model in lmc, its weights, and the PyTorch twin that holds the same."""
    import torch

    large = load("benchmarks.large")
    options = large.reduced(large_options(large, name))
    architecture = {key: value for key, value in options.items() if key.startswith("model.")}
    model = build(tiny_config(architecture, ROWS, vocab_size=options["model.vocab_size"]))
    params = randomized(model)
    for key in params:
        if key.endswith("balance_bias"):  # the workload never moves it from zero
            params[key] = np.zeros_like(params[key])
    twin = load("benchmarks.twin").Twin(model.config, ROWS["data.length"])
    weights = twin_weights(params, model.config, twin.embed.num_embeddings)
    twin.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    return model, params, twin


@pytest.mark.parity
@pytest.mark.parametrize("name", ["gpt2-124m", "moe-small", "decode-1b"])
def test_the_twin_has_lmc_s_loss_given_its_weights(load, name):
    import torch

    model, params, twin = twins(load, name)
    batch = as_batch(np.random.default_rng(0).integers(0, model.config.vocab_size, (3, ROWS["data.length"])))
    expected = logits(model, params, batch)
    errors = -np.take_along_axis(np.asarray(jax.nn.log_softmax(expected)), batch.targets[..., None], -1)
    routing = jax.jit(lambda params: bind(model, params)(batch)[2])(params)
    balance = sum(stats.balance.mean() for stats in routing.values())

    tokens, targets = torch.tensor(batch.tokens).long(), torch.tensor(batch.targets).long()
    with torch.no_grad():
        hidden, _ = twin(tokens, torch.arange(tokens.shape[1]))
        assert_close(twin.logits(hidden)[..., : model.config.vocab_size].numpy(), expected)
        assert_close(twin.loss(tokens, targets).numpy(), errors.mean() + model.config.moe.balance_loss * balance)


@pytest.mark.parity
def test_the_twin_decodes_lmc_s_tokens_given_its_weights(load):
    model, params, twin = twins(load, "decode-1b")

    def read(wanted):
        return {name: jax.device_put(params[name], like.sharding) for name, like in wanted.items()}

    source = replace(load("benchmarks.large").random_model(model.config), read=read)
    served, cache = Served(source, {"mesh.data": 1}), twin.empty_cache()
    for ids in ([5, 17, 3, 99, 42, 8, 61, 20], [7, 7, 30]):  # the second finds the first's keys in the twin's cache
        [expected] = served.generate([Prompt(ids, stop_ids=[])], Decoding(24))
        assert len(set(expected.tokens)) > 2
        assert load("benchmarks.twin_loops").greedy(twin, twin.next_token, cache, ids, 24) == list(expected.tokens)


@pytest.mark.parity
def test_the_large_workloads_run_at_a_reduced_size():
    command = [sys.executable, TOOLS / "bench.py", "gpu", "--reduced", "--rounds", "1", "--seconds", "0", "--json"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.run([*command, "--peers", "eager"], stdout=subprocess.PIPE, check=True, env=offline).stdout
    rows = {(row["workload"], row["side"]): row for row in map(json.loads, output.splitlines())}
    pairs = set(itertools.product(["gpt2-124m", "moe-small", "decode-1b"], ["lmc", "PyTorch eager"]))
    assert rows.keys() == pairs | {("moe-small", "lmc, dense twin")}
    routed, dense = rows["moe-small", "lmc"], rows["moe-small", "lmc, dense twin"]
    assert dense["ratio"][0] == pytest.approx(routed["tokens_per_second"] / dense["tokens_per_second"])
