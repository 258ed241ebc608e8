"""The step, compiled for GPUs that are not here: `make test-compiled`. The checks read the scheduled HLO."""

import json
import math
import os
import re
from dataclasses import dataclass

import jax
import pytest

import lmc
from lmc.cli.main import main
from lmc.config.files import recipes
from lmc.model.parameters import specs
from lmc.training import plan
from lmc.training.step import Trainer
from lmc.training.traffic import Program

pytestmark = pytest.mark.compiled

# These go on from a run of llava-pretrain, and so have its model.
SECOND_STAGE = ("llava-finetune", "llava-lora")
TOPOLOGIES = {"dense-7b": "h100:8", "moe-16b": "h100:2x8"}
SMALL = {"model.width": 512, "model.heads": 8, "model.ffn_width": 1024, "model.vocab_size": 1001}
SMALL |= {"data.length": 640, "data.batch_size": 128, "optim.rows_per_device": 2, "mesh.fsdp": 1}
DENSE = SMALL | {"model.kv_heads": 4}
SPARSE = SMALL | {"model.moe.experts": 16, "model.moe.top_k": 2, "model.moe.expert_width": 384, "mesh.expert": 1}
SPARSE |= {"model.moe.layers": (0, 1), "model.mla.kv_rank": 96}


@pytest.fixture(autouse=True)
def two_layers(monkeypatch):
    """Every decoder and encoder is cut, a pretrained one too."""

    def cut(config):
        config, tokenizer = with_models(config)
        changes = {"model.layers": 2}
        for name, value in config.flat(given=True).items():
            if name.endswith(".layers") and value:
                changes[name] = min(value, 2) if isinstance(value, int) else [layer for layer in value if layer < 2]
        return config.replace(changes), tokenizer

    with_models = plan.with_models
    monkeypatch.setattr(plan, "with_models", cut)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_enable_compilation_cache", True)


@dataclass
class Step:
    trainer: Trainer
    text: str
    program: Program

    def attention_calls(self, backward=False):
        """Each call of cuDNN, and how often it runs in a step."""
        found = [(call, times) for call, times, _ in self.program.launches() if "__cudnn$fmha" in call.attributes]
        return [
            (call, times) for call, times in found if bool(re.search(r"\$fmha\w*Backward", call.attributes)) == backward
        ]

    def written(self):
        """The type and shape of each array that the step writes to memory, when routing is even."""
        return {(kind, shape) for call, _, _ in self.program.launches() for kind, shape, _ in call.arrays}


def compiled(recipe, topology, *changes):
    options = {name: value for change in changes for name, value in change.items()}
    config = lmc.load_config(recipe, options)
    trainer = plan.planned_trainer(config, plan.topology_mesh(config, topology))
    text = plan.compiled_step(trainer).as_text()
    return Step(trainer, text, Program(text))


def assert_no_dense_bias(step):
    length = step.trainer.config.data.row_length
    assert step.attention_calls() and step.attention_calls(backward=True) and "fmhaScaleBias" not in step.text
    assert not [shape for _, shape in step.written() if len(shape) > 2 and shape[-2:] == (length, length)]


def assert_no_copies_of_experts(step):
    """No array holds more matrices than the experts have, as one for each tile would; none is gathered or scattered."""
    config = step.trainer.config
    matrix = sorted(next(spec.shape[1:] for spec in specs(step.trainer.model).values() if "experts" in spec.axes))
    layers, matrices = len(config.model.moe_layers), []
    for call, _, _ in step.program.launches():
        fused = step.program.computations.get(call.callee() or "", {})
        for _, shape, _ in call.arrays:
            if len(shape) > 2 and sorted(shape[-2:]) == matrix:
                matrices.append(math.prod(shape[:-2]))
                assert not {part.opcode for part in (call, *fused.values())} & {"gather", "scatter"}, call.name
    assert matrices and max(matrices) <= layers * config.model.moe.experts


def assert_idle_rounds_cost_nothing(step):
    """Overflow lies in loops that usually make no trip, and not in branches, which would have to fill their results.

    The one branch allowed is that by which DPO and distillation spare the head a chunk with no targets.
    """
    branches = [line for line in step.text.splitlines() if " conditional(" in line]
    if step.trainer.config.objective.name in ("dpo", "distill"):
        branches = [line for line in branches if "/skip_chunks/cond" not in line]
    assert not branches
    for scope in step.program.computations.values():
        for loop in (part for part in scope.values() if part.opcode == "while"):
            if "known_trip_count" not in loop.attributes:
                carried = [scope[name] for name in scope[loop.operands[0]].operands]
                zeros = [part.name for part in carried if part.size > 2**20 and filled(step.program, part)]
                assert not zeros


def filled(program, instruction):
    """Whether an array is made from constants alone."""
    return instruction.opcode in ("broadcast", "fusion") and all(
        program_part.opcode != "parameter" or program_part.size <= 8
        for program_part in program.computations.get(instruction.callee() or "", {}).values()
    )


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe(recipe):
    options = {"data.length": 3072} if recipe == "dense-7b" else {}  # or its width would pass for a row's length
    if recipe == "qlora":  # a base that is quick to fetch
        options = {"init.base": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    if recipe in SECOND_STAGE:
        first = lmc.load_config("llava-pretrain")
        options = {f"init.{name}": getattr(first.init, name) for name in ("base", "image", "allow_missing_projector")}
        options["model.image.height"] = first.model.image.height
    step = compiled(recipe, TOPOLOGIES.get(recipe, "h100:1"), options)
    model, compute = step.trainer.config.model, step.trainer.model.compute
    assert (compute.attention == "blockwise") == bool(model.attention_dropout_rate)
    if compute.attention != "blockwise":
        assert step.attention_calls() and "fmhaScaleBias" not in step.text
    if recipe in ("gpt2-124m", "dense-7b", "moe-16b"):
        assert_no_dense_bias(step)
    if recipe == "moe-16b":
        assert_no_copies_of_experts(step)
    assert_idle_rounds_cost_nothing(step)


@pytest.mark.parametrize(
    ("topology", "mesh"),
    [
        ("h100:2x8", {"fsdp": 4, "tensor": 2, "sequence_parallel": True}),
        ("h100:2x8", {"stage": 2, "fsdp": 4}),
        ("h100:8", {"fsdp": 2, "context": 2}),
        ("a100:8", {"fsdp": 8}),
    ],
    ids=str,
)
def test_the_usual_meshes_of_a_dense_model(topology, mesh):
    step = compiled("dense-7b", topology, DENSE, {f"mesh.{axis}": size for axis, size in mesh.items()})
    assert_no_dense_bias(step)
    assert_idle_rounds_cost_nothing(step)


@pytest.mark.parametrize(
    ("topology", "changes"),
    [
        ("h100:1", {"compute.remat": "none", "compute.scan_layers": False}),
        ("h100:8", {"mesh.expert": 8, "compute.exchange": "ragged"}),
        ("h100:2x8", {"mesh.stage": 2, "mesh.expert": 4}),
    ],
    ids=str,
)
def test_the_usual_meshes_of_experts(topology, changes):
    step = compiled("moe-16b", topology, SPARSE, changes)
    assert_no_dense_bias(step)
    assert_no_copies_of_experts(step)
    assert_idle_rounds_cost_nothing(step)
    assert ("ragged-all-to-all" in step.program.traffic().collectives) == ("compute.exchange" in changes)
    # MLA's values are not widened to the size of its keys.
    assert all(call.arrays[0][1][-1] == 128 for call, _ in step.attention_calls())


def test_cudnn_is_given_windows_and_the_offsets_of_packed_rows():
    step = compiled("dense-7b", "h100:1", DENSE, {"model.window": 200, "data.packing_buffer": 100})
    assert step.trainer.model.compute.attention == "cudnn-packed"
    assert_no_dense_bias(step)
    assert all(re.search(r'"sliding_window_length": ?200', call.attributes) for call, _ in step.attention_calls())


@pytest.mark.parametrize(
    ("changes", "forward_calls"),
    [
        ({}, 2),
        ({"compute.remat": "matmuls"}, 1),
        ({"compute.remat_keep": ("attention",), "compute.remat_offload": ("input", "qkv")}, 1),
    ],
    ids=str,
)
def test_attention_that_is_kept_runs_forwards_once(changes, forward_calls):
    step = compiled("dense-7b", "h100:1", DENSE, {"compute.remat_keep": ()}, changes)
    forwards, backwards = (sum(times for _, times in step.attention_calls(backward)) for backward in (False, True))
    assert forwards == forward_calls * backwards
    assert ("S(5)" in step.text) == ("compute.remat_offload" in changes)  # the host's memory


def test_what_each_microbatch_moves_under_fsdp():
    """The vocabulary is padded once, weights are stacked once, and all of them travel in bfloat16."""
    step = compiled("dense-7b", "h100:8", DENSE, {"mesh.fsdp": 8, "model.vocab_size": 5001})
    repeated = [call for call, times, _ in step.program.launches() if times > 1]
    gathered = [array for call in repeated if call.opcode.startswith("all-gather") for array in call.arrays]
    assert gathered and {kind for kind, _, _ in gathered} == {"bf16"}
    logits = {shape for call in repeated for _, shape, _ in call.arrays if len(shape) == 2 and shape[0] == 2 * 640}
    assert {shape[1] for shape in logits if shape[1] > 5000} == {5120}
    roots = [(step.program.roots.get(call.callee() or "", call), times) for call, times, _ in step.program.launches()]
    joined = [(root, times) for root, times in roots if root.opcode == "concatenate" and root.arrays[0][1][0] == 2]
    assert {times for root, times in joined if "dimensions={0}" in root.attributes} == {1}


def test_float32_products_are_not_rounded():
    step = compiled("dense-7b", "h100:1", DENSE, {"compute.dtype": "float32", "data.length": 128})
    products = [call for call, _, _ in step.program.launches() if "__cublas" in call.attributes]
    assert products and all('"operand_precision":["HIGHEST","HIGHEST"]' in call.attributes for call in products)


def test_a_step_too_large_for_the_gpus_gets_advice_that_makes_it_fit(capsys):
    model = "--n_embd 256 --n_head 2 --n_inner 32768 --dropout 0 --dataset text --tgt_len 1024 --batch-size 2048"
    flags = f"plan {model} --mesh.fsdp 2 --topology h100:2 --json".split()
    assert main(flags) == 1
    verdict = json.loads(capsys.readouterr().out)["compiled"]
    assert verdict["peak_bytes"] > verdict["capacity_bytes"] > 70 * 2**30
    changes = [word for line in verdict["advice"][:2] for word in line.partition(":")[0].split()]
    assert main(flags + changes + ["--optim.rows_per_device", "64"]) == 0
    verdict = json.loads(capsys.readouterr().out)["compiled"]
    assert verdict["bytes_moved"] > verdict["scratch_bytes"] > 0 and verdict["collectives"]["all-gather"]["count"] > 0
