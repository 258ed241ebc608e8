"""Choosing a run's kernels: of those that can serve and prove right on its devices, the fastest."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
from jax.sharding import Mesh

from lmc.config import ComputeConfig, Config
from lmc.errors import install_command
from lmc.model.decoder import Decoder
from lmc.ops import attention, cudnn_attention
from lmc.ops.kernel_cases import Case, Usage, attention_case, experts_case
from lmc.ops.kernel_trials import UNCHECKED, Trial, try_kernels
from lmc.ops.shapes import Heads
from lmc.parallel import hosts
from lmc.parallel.mesh import row_multiple

logger = logging.getLogger(__name__)

# By op and platform. Where nothing can be timed, the first that can serve is taken. The last serves everything.
CANDIDATES = {
    "attention": {
        "cpu": ("blockwise",),
        "gpu": ("cudnn", "cudnn-packed", "cudnn-masked", "blockwise"),
        "tpu": ("splash", "splash-1024", "splash-2048", "blockwise"),
    },
    "encoder_attention": {"cpu": ("blockwise",), "gpu": ("cudnn", "blockwise"), "tpu": ("splash", "blockwise")},
    "experts": {"cpu": ("tiled",), "gpu": ("tokamax", "tiled", "batched"), "tpu": ("megablox", "tokamax", "batched")},
    "exchange": {"cpu": ("gather",), "gpu": ("ragged", "gather"), "tpu": ("ragged", "gather")},
}
CPU_RIVALS = {"attention": ("plain",), "experts": ("batched",)}  # which a survey times too, for comparison
# What a plan passes over unless it is asked for: it is seldom the fastest, or needs the device itself to compile.
UNPLANNED = ("tiled", "tokamax", "ragged")
# lmc's own kernels. Its tests cover them, so a run that names one takes it unchecked.
OWN = ("plain", "blockwise", "tiled", "batched", "gather")
PLATFORMS = {
    "splash": ("tpu",),
    "megablox": ("tpu",),
    "cudnn": ("gpu",),
    "tokamax": ("gpu", "tpu"),
    "ragged": ("gpu", "tpu"),
}
TOKAMAX_JAX = (0, 11, 1)
# `plan` runs nothing. `measure` runs what the choice needs. `survey` runs every kernel that can.
Mode = Literal["plan", "measure", "survey"]
_Call = tuple[Heads, int, int]  # of attention: its shape, rows and length


class Choice(NamedTuple):
    names: dict[str, str]  # by op, which is also the name of an option under `compute`
    trials: list[Trial]


class _Op(NamedTuple):
    name: str
    wish: str
    obstacle: Callable[[str], str | None]
    cases: Callable[[], list[Case]]


def choose_kernels(config: Config, mesh: Mesh, usage: Usage | None = None, mode: Mode = "measure") -> ComputeConfig:
    """`config.compute` with the kernels to use, by default in training on plain text. Every host must call this."""
    return announced(config.compute, compare_kernels(config, mesh, usage or training_usage(config, mesh), mode).names)


def announced(compute: ComputeConfig, names: dict[str, str]) -> ComputeConfig:
    logger.info("Kernels: %s", ", ".join(f"{name} {op.replace('_', ' ')}" for op, name in names.items()))
    return compute.replace(names)


def installed(names: dict[str, str]) -> bool:
    """Whether this host has the libraries of an earlier choice."""
    return "tokamax" not in names.values() or bool(importlib.util.find_spec("tokamax"))


def training_usage(config: Config, mesh: Mesh) -> Usage:
    """A pipeline's stage sees one of its microbatches at a time."""
    rows, stages = config.microbatch_rows(row_multiple(mesh)), mesh.shape["stage"]
    return Usage(rows * stages // (config.mesh.microbatches or stages), config.data.row_length)


def compare_kernels(config: Config, mesh: Mesh, usage: Usage, mode: Mode = "measure") -> Choice:
    """A kernel that is absent, fails or is wrong costs a line in the log."""
    model, compute, platform = Decoder(config.model), config.compute, mesh.devices.flat[0].platform
    dtype, choice = compute.chosen_dtype(platform != "cpu"), Choice({}, [])
    experts = Counter(block.ffn.kernel_shape for block in model.layers if block.ffn.kernel_shape)

    def attention_op(name: str, wish: str, calls: Counter[_Call]) -> _Op:
        def cases() -> list[Case]:
            typical = usage.segments() if usage.segments and name == "attention" else None
            return [attention_case(*call, layers, dtype, typical) for call, layers in calls.items()]

        return _Op(name, wish, partial(_attention_obstacle, list(calls), dtype, usage.training), cases)

    def experts_op(name: str, wish: str) -> _Op:
        def cases() -> list[Case]:
            kernel = choice.names.get("experts")
            return [experts_case(shape, usage, layers, dtype, kernel) for shape, layers in experts.items()]

        return _Op(name, wish, partial(_experts_obstacle, dtype), cases)

    in_decoder = Counter((block.attention.kernel_shape, usage.rows, usage.length) for block in model.layers)
    asked = dict.fromkeys(config.model.slot_tokens, 1) if config.answers.path else {}  # the data may lack their media
    in_encoders = Counter(
        (block.attention.kernel_shape, usage.rows * slots, encoder.tokens)
        for modality, slots in (Counter(usage.slots) | Counter(asked)).items()
        for encoder in model.encoders(modality).values()
        for block in encoder.running_blocks
    )
    ops = [attention_op("attention", compute.attention, in_decoder)]
    if in_encoders:
        ops.append(attention_op("encoder_attention", compute.encoder_attention or compute.attention, in_encoders))
    if experts:
        ops.append(experts_op("experts", compute.experts))
    elif compute.experts != "auto" and not config.objective.teacher:
        # As for any kernel that cannot serve: one command may train dense and MoE models, in a sweep or a study.
        logger.warning("Not using %s, because the model has no routed experts", compute.experts)
    if experts and mesh.shape["expert"] > 1:
        ops.append(experts_op("exchange", compute.exchange))

    with jax.set_mesh(mesh):
        for op in ops:
            if mode == "plan":
                name, trials = _foreseen(op, platform, bool(config.data.packing_buffer))
            else:
                name, trials = _measured(op, platform, dtype, usage.training, mode == "survey")
            choice.names[op.name] = name
            choice.trials.extend(trial._replace(chosen=trial.name == name) for trial in trials)
            if mode != "survey":
                _report(op, name, trials)
    return choice


def _groups(op: _Op, platform: str) -> list[list[str]]:
    """The kernels to try: first those that the user asked for, where `cudnn` or `splash` means any of its forms."""
    candidates = list(CANDIDATES[op.name].get(platform, CANDIDATES[op.name]["cpu"]))
    if op.wish == "auto":
        return [candidates]
    wished = [name for name in candidates if name.partition("-")[0] == op.wish] or [op.wish]
    return [wished, [name for name in candidates if name not in wished]]


def _foreseen(op: _Op, platform: str, packed: bool) -> tuple[str, list[Trial]]:
    trials: list[Trial] = []
    for names in _groups(op, platform):
        if packed and {"cudnn", "cudnn-packed"} <= set(names):
            names.remove("cudnn")
        for name in [name for name in names if name not in UNPLANNED or len(names) == 1]:
            if not (problem := _obstacle(op, name, platform)):
                return name, trials
            trials.append(Trial(op.name, name, problem=problem))
    raise AssertionError("the last candidate serves everything")


def _measured(op: _Op, platform: str, dtype: str, training: bool, survey: bool) -> tuple[str, list[Trial]]:
    rivals = CPU_RIVALS.get(op.name, ()) if survey and platform == "cpu" else ()
    trials: list[Trial] = []
    for names in _groups(op, platform):
        by_host = hosts.gather([_obstacle(op, name, platform) for name in names])
        problems = [next(filter(None, found), None) for found in zip(*by_host, strict=True)]
        trials += [Trial(op.name, name, problem=why) for name, why in zip(names, problems, strict=True) if why]
        able = [name for name, why in zip(names, problems, strict=True) if not why]
        if len(able) == 1 and able[0] in OWN and not survey:
            return able[0], trials
        if able:
            others = [name for name in rivals if name not in able]
            logger.info("Checking and timing the kernels for %s.", op.name.replace("_", " "))
            trials += try_kernels(op.name, able + others, op.cases(), dtype, training)
        if sound := [trial for trial in trials if trial.name in able and not trial.problem]:
            return min(sound, key=lambda trial: trial.seconds or 0.0).name, trials
        # The plain form needs more memory than any kernel, and its failure says nothing against the user's choice.
        for trial in trials:
            if op.wish in (trial.name, trial.name.partition("-")[0]) and str(trial.problem).startswith(UNCHECKED):
                logger.warning("Using %s as asked, though %s", trial.name, trial.problem)
                return trial.name, [other for other in trials if other.problem != trial.problem]
    return CANDIDATES[op.name].get(platform, CANDIDATES[op.name]["cpu"])[-1], trials


def _report(op: _Op, chosen: str, trials: Sequence[Trial]) -> None:
    """Kernels that share a problem share a line. It is a warning if it overrules the user, or a kernel is wrong."""
    for problem in dict.fromkeys(trial.problem for trial in trials if trial.problem):
        sharing = [trial for trial in trials if trial.problem == problem]
        overruled = op.wish not in ("auto", chosen, chosen.partition("-")[0])
        level = logging.WARNING if overruled or sharing[0].seconds or chosen in OWN else logging.INFO
        logger.log(level, "Not using %s, because %s", " or ".join(trial.name for trial in sharing), problem)
    if timed := [f"{trial.name} {1000 * trial.seconds:.3g}" for trial in trials if trial.seconds and not trial.problem]:
        logger.info("Milliseconds in %s: %s", op.name.replace("_", " "), ", ".join(timed))


def _obstacle(op: _Op, name: str, platform: str) -> str | None:
    needed = PLATFORMS.get(name.partition("-")[0], (platform,))
    if platform not in needed:
        return f"it needs a {' or a '.join(map(str.upper, needed))}"
    return op.obstacle(name)


def _attention_obstacle(calls: Sequence[_Call], dtype: str, training: bool, name: str) -> str | None:
    for shape, _, length in calls:
        dropout, grouped = shape.dropout if training else 0.0, shape.kv_heads < shape.heads
        problem = attention.obstacle(
            name, dtype=dtype, length=length, heads=shape.heads, dropout=dropout, sinks=shape.sinks
        )
        if not problem and name.startswith("cudnn"):
            problem = cudnn_attention.obstacle(name, max(shape.key_size, shape.value_size), grouped)
        if not problem and name.startswith("splash-") and length % int(name.partition("-")[2]):
            problem = f"its blocks do not divide rows of {length} tokens"
        if problem:
            return problem
    return None


def _experts_obstacle(dtype: str, name: str) -> str | None:
    if (name, dtype) in (("megablox", "float16"), ("tokamax", "float32")):
        return f"it cannot compute in {dtype}"
    if not installed({"experts": name}):
        if jax.__version_info__ < TOKAMAX_JAX:
            return f"it is not installed, and needs JAX {'.'.join(map(str, TOKAMAX_JAX))} or later"
        # Unpinned, pip would upgrade JAX and leave the device's plug-in behind.
        return f"it is not installed ({install_command('tokamax')} jax=={jax.__version__})"
    return None
