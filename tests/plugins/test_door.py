"""Plug-ins in a file of the user's, through the command line."""

import json

import numpy as np
import pytest
import yaml

import lmc
from tests.runs import TINY, checksums, metrics

BOTTLENECK = """
import jax
from lmc.extend import FeedForward, Linear, Order, Section, Slot, Symmetry, option, register

class Options(Section):
    units: int = option(5, "Hidden units", gt=0)

@register("ffn", "bottleneck", Options)
class Bottleneck(FeedForward):
    def __init__(self, args):
        stream, hidden = (("embed", args.config.width),), (("mlp", args.options.units),)
        self.up, self.down = Linear(stream, hidden, ("normal", 0.3)), Linear(hidden, stream, ("normal", 0.3))

    def __call__(self, x, context):
        return self.down(jax.nn.gelu(self.up(x)))
"""
SYMMETRIC = """
    def symmetries(self, place):
        slots = Slot(f"{place.part}.up.kernel", 1), Slot(f"{place.part}.down.kernel", 0, -1)
        return [Symmetry("units", place.part, Order(), slots, self.up.kernel.spec.shape[1])]
"""
FORGETFUL = """
from lmc.extend import OrdinaryAttention, register

@register("attention", "forgetful")
class Forgetful(OrdinaryAttention):
    def __call__(self, x, context, cache):
        return super().__call__(x, context, None)[0], cache
"""
PER_ROW = """
from lmc.extend import Objective, register

@register("objective", "per_row")
class PerRow(Objective):
    def counts(self, batch):
        return 1.0 * (batch.weights.sum(1) > 0)

    def loss(self, model, hidden, batch):
        losses = model.token_losses(hidden, batch.targets) * batch.weights
        return losses.sum(), {"by_position": (losses.sum(0), self.counts(batch).sum())}
"""
OPTIMIZERS = """
import optax
from lmc.extend import register

register("optimizer", "factored")(lambda args: optax.adafactor(1.0, min_dim_size_to_factor=2))
register("optimizer", "noisy")(lambda args: optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(1.0, 0.9)))
register("optimizer", "reads_the_loss")(lambda args: optax.polyak_sgd(10.0))
"""
PROBES = """
from lmc.extend import Section, option, register

class Options(Section):
    fail_at: int = option(0, "The step at which to fail")

@register("probe", "peek", Options)
def peek(snapshot):
    assert snapshot.step != snapshot.options.fail_at
    weights = snapshot.activations("attention.weights")["layers.0.attention.weights"]
    return {"first": snapshot.params["embed.table"][0, 0], "attention": weights.sum(-1).mean()}
"""


def test_a_file_of_plug_ins_brings_its_options(command, plugin, tmp_path):
    flag = plugin(BOTTLENECK)
    assert "--model.units" not in command("train", "--help").out
    shown = command("train", flag, "--help").out
    assert "--model.units" in shown and "bottleneck" in shown

    def parameters(*words):
        status, out, err = command("plan", *TINY, "--model.vocab_size=9", "--json", flag, *words)
        return json.loads(out)["parameters"] if status == 0 else err

    (tmp_path / "idea.yaml").write_text("model: {ffn: bottleneck, units: 7}")
    five = parameters("--model.ffn=bottleneck")
    assert parameters("--model.ffn=bottleneck", "--model.units=6") == five + 2 * 16
    assert parameters(tmp_path / "idea.yaml") == five + 4 * 16
    assert "model.units: input should be greater than 0" in parameters("--model.ffn=bottleneck", "--model.units=0")
    assert "model.units would change nothing. With the ffn bottleneck" in parameters("--model.units=6")
    assert "the ffn bottleneck has no experts" in parameters("--model.ffn=bottleneck", "--model.moe.experts=4")
    assert "Did you mean bottleneck" in parameters("--model.ffn=botleneck")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('register("ffn", "mlp")(object)', "The ffn mlp is already registered"),
        ('register("layer", "mine")', "no kind of plug-in called layer"),
        ('register("ffn", "My Layer")', "small letters"),
        ('class O(Section):\n width: int = option(1, "")\nregister("ffn", "a", O)(object)', "is an option of lmc"),
        ('class O(Section):\n size: int\nregister("ffn", "a", O)(object)', "with a default"),
    ],
)
def test_a_mistake_in_registering_is_named(command, plugin, text, message):
    status, _, err = command("train", plugin(f"from lmc.extend import *\n{text}"))
    assert status == 2 and message in err


@pytest.mark.slow
def test_a_layer_is_saved_by_name_and_is_aligned_only_once_it_has_symmetries(command, train_tiny, plugin, tmp_path):
    flag, runs = plugin(BOTTLENECK), [tmp_path / "a", tmp_path / "b"]
    for seed, run in enumerate(runs):
        assert train_tiny(run, flag, "--model.ffn=bottleneck", f"--seed={seed}").status == 0
    saved = (runs[0] / "config.yaml").read_text()
    assert yaml.safe_load(saved)["model"]["units"] == 5 and "idea" not in saved
    connect = ["connect", *runs, "--points=3", "--batches=1", "--json", f"--out={tmp_path}"]
    assert "The ffn bottleneck states no symmetries" in command(*connect).err
    assert command("merge", *runs, "--align=none", f"--out={tmp_path}/merged").status == 0

    plugin.forget()
    for model in (runs[0], tmp_path / "merged"):
        status, _, err = command("generate", model, "--prompt=the")
        assert status == 2 and "no ffn called bottleneck" in err and "--plugin" in err
    status, out, err = command(*connect, plugin(BOTTLENECK + SYMMETRIC))
    assert status == 0, err
    assert {"units", "residual-rotation"} <= set(json.loads(out)["pairs"][0]["symmetries"])


@pytest.mark.slow
def test_a_layer_that_ignores_its_cache_does_not_generate(command, train_tiny, plugin, tmp_path):
    assert train_tiny(tmp_path / "run", plugin(FORGETFUL), "--model.attention=forgetful").status == 0
    assert "The attention forgetful does not fill its cache" in command("generate", tmp_path / "run", "--prompt=a").err


@pytest.mark.parametrize("flag", ["--model.attention=forgetful", "--model.ffn=bottleneck"])
def test_a_base_s_redrawn_layers_cannot_take_a_plug_in(train_tiny, tiny_run, plugin, tmp_path, flag):
    words = plugin(BOTTLENECK + FORGETFUL), f"--init-from={tiny_run}", "--init.layers=0", flag
    status, _, err = train_tiny(tmp_path / "run", *words)
    assert status == 2 and flag.partition("=")[2] in err and "in the base" in err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["factored", "noisy", "reads_the_loss"])
def test_any_optax_transform_resumes_exactly_on_a_mesh(train_tiny, plugin, tmp_path, name):
    words = plugin(OPTIMIZERS), f"--optim.name={name}", "--mesh.fsdp=2", "--keep-every=4"
    assert train_tiny(tmp_path / "whole", *words).status == 0
    assert train_tiny(tmp_path / "resumed", *words, f"--run.restore={tmp_path}/whole@4").status == 0
    assert checksums(tmp_path / "resumed") == checksums(tmp_path / "whole") != checksums(tmp_path / "whole", 8)
    plugin.forget()
    assert lmc.evaluate(lmc.load_model(tmp_path / "whole"))["loss"] > 0


def test_an_objective_serves_the_step_and_evaluation(train_tiny, tiny_run, plugin, tmp_path):
    """A full row has 16 targets."""
    assert train_tiny(tmp_path / "run", plugin(PER_ROW), "--objective=per_row").status == 0
    ours, usual = metrics(tmp_path / "run"), metrics(tiny_run)
    assert ours[0]["loss"] == pytest.approx(16 * usual[0]["loss"], rel=1e-5) and "ppl" not in ours[0]
    last, rows = ours[-1], -(-ours[-1]["eval_tokens"] // 16)
    assert last["eval_loss"] * rows == pytest.approx(np.log(last["eval_ppl"]) * last["eval_tokens"], rel=1e-5)
    for prefix in ("", "eval_"):
        assert sum(last[f"{prefix}by_position"]) == pytest.approx(last[f"{prefix}loss"], rel=1e-5)


@pytest.mark.slow
def test_an_edited_plug_in_makes_another_run(command, train_tiny, plugin, tmp_path):
    def train(text, folder=None):
        plugin.forget()
        place = f"--run-dir={folder}" if folder else f"--run.save_dir={tmp_path}/runs"
        return train_tiny(None, plugin(text), "--objective=per_row", place)

    assert train(PER_ROW).status == 0
    (first,), doubled = (tmp_path / "runs").iterdir(), PER_ROW.replace("return losses", "return 2 * losses")
    assert "Resuming from step 12" in train(f"# A remark\n{PER_ROW}").err
    assert train(doubled).status == 0
    (second,) = set((tmp_path / "runs").iterdir()) - {first}
    assert metrics(second)[0]["loss"] == pytest.approx(2 * metrics(first)[0]["loss"], rel=1e-4)
    status, _, err = train(doubled, first)
    assert status == 2 and "run.plugin_code was" in err and f"lmc train {first}" in err
    status, _, err = command("train", first, "--max_step=13")
    assert status == 0 and "It goes on with the new code" in err


def test_probes_log_numbers_and_change_no_bit_of_training(train_tiny, tiny_run, plugin, tmp_path):
    run, words = tmp_path / "run", (plugin(PROBES), "--run.probes", "peek", "norms", "--run.probe_every=3")
    with pytest.raises(AssertionError):
        train_tiny(run, *words, "--run.fail_at=6")
    assert "Resuming from step 6" in train_tiny(run, *words).err
    assert checksums(run) == checksums(tiny_run)
    lines = {line["step"]: line for line in metrics(run) if "peek/first" in line}
    assert list(lines) == [3, 9, 12] and lines[12]["peek/attention"] == pytest.approx(1)
    table = np.asarray(lmc.load_model(f"{run}@12").params["embed.table"])
    assert lines[12]["peek/first"] == table[0, 0]
    assert lines[12]["norms/weight/embed.table"] == pytest.approx(np.sqrt(np.mean(table**2)))
    assert lines[12]["norms/gradient/embed.table"] > 0 and lines[12]["norms/activation/layers.0.stream"] > 0
