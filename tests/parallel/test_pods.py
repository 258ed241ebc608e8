"""The large recipes, compiled for TPU pods that are not here. These need libtpu, but no TPU; `-s` shows the figures."""

import importlib.util
import json
import math
import re

import jax
import pytest

from lmc.cli.arguments import parse_run
from lmc.cli.main import main
from lmc.cli.plan import COMPILE_ONLY
from lmc.model.accounting import flops_per_token
from lmc.model.parameters import specs
from lmc.ops import loss
from lmc.training.plan import planned_trainer, topology_mesh, traced_step

pytestmark = [pytest.mark.full, pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")]
SMALL = "--n_layer 2 --n_embd 256 --n_head 2 --n_inner 512 --dropout 0 --dataset text"


@pytest.fixture(autouse=True)
def compile_only(monkeypatch):
    for name, value in COMPILE_ONLY.items():
        monkeypatch.setenv(name, value)
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    yield
    jax.config.update("jax_platforms", platforms)


def kernel_free_flops(trainer):
    """The model's own count for one token, less attention's scores and the routed experts."""
    moe = trainer.config.model.moe
    routed = sum(math.prod(spec.shape) for spec in specs(trainer.model).values() if "experts" in spec.axes)
    # With rows of one token, the scores cost a few thousandths of a percent.
    return flops_per_token(trainer.model, 1) - (6 * routed * moe.chosen // moe.experts if routed else 0)


@pytest.mark.parametrize(
    ("recipe", "topology"), [("dense-7b", "v5e:8x8"), ("moe-16b --model.moe.layers 1", "v5p:4x4x4")]
)
def test_no_work_is_repeated_on_64_chips(recipe, topology, monkeypatch):
    # The compiler counts a loop's body once, so layers, microbatches and the loss's chunks must not loop.
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 2**40)
    unrolled = "--n_layer 2 --compute.scan_layers false --batch-size 64 --optim.accumulate 1"
    config = parse_run(f"{recipe} {unrolled}".split(), "plan")[0]
    trainer = planned_trainer(config, topology_mesh(config, topology))
    compiled = traced_step(trainer).lower().compile()

    text, tokens = compiled.as_text(), config.data.row_length
    assert "splash" in text and ("gmm" in text) == bool(config.model.moe_layers)
    # A kernel is opaque to the compiler, which adds whatever the kernel declares for its worst case.
    declared = sum(map(int, re.findall(r'"cost_estimate":\{"flops":"(\d+)"', text)))
    counted, own = compiled.cost_analysis()["flops"] - declared, tokens * kernel_free_flops(trainer)
    apart = tokens * flops_per_token(trainer.model, tokens) - own
    print(f"\n{recipe}: {counted:.3e} FLOPs a chip against {own:.3e}: {counted / own:.2f}x; {apart:.3e} in kernels")
    assert 0.7 < counted / own < 1.5


def test_a_step_too_large_for_the_chips_gets_advice_that_makes_it_fit(capsys):
    flags = f"plan {SMALL} --n_inner 16384 --tgt_len 1024 --batch-size 1024 --topology v5e:2x2 --json".split()
    assert main(flags) == 1
    verdict = json.loads(capsys.readouterr().out)["compiled"]
    assert verdict["peak_bytes"] > verdict["capacity_bytes"] > 15 * 2**30
    changes = [word for line in verdict["advice"][:2] for word in line.partition(":")[0].split()]
    assert main(flags + changes) == 0


def test_every_axis_compiles_at_once_over_two_slices(capsys):
    mesh = "--mesh.stage 2 --mesh.fsdp 2 --mesh.expert 2 --mesh.context 2 --mesh.tensor 2 --sequence-parallel"
    model = "--num-routed-experts 4 --kv_lora_rank 32 --model.vocab_size 1001 --tgt_len 512 --batch-size 32"
    assert main(f"plan {SMALL} {model} {mesh} --topology v5e:4x8 --slices 2 --json".split()) == 0
    output = capsys.readouterr()
    assert "splash attention, megablox experts" in output.err
    assert set(json.loads(output.out)["mesh"].values()) == {2}
