"""What a run will cost, worked out without data or weights; and its real step, compiled for devices here or afar."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from lmc.batch import Batch, Media
from lmc.config import Config
from lmc.config.resolve import resolve
from lmc.data.tokenizers import BYTES, END, Tokenizer, load_tokenizer
from lmc.data.tokens.agreement import own_tokenizer
from lmc.data.tokens.opening import holds_tokens, open_tokens
from lmc.errors import UserError
from lmc.model.accounting import count_parameters, describe, flops_per_token
from lmc.model.decoder import Decoder
from lmc.model.kernels import choose_kernels, training_usage
from lmc.parallel.axes import MESH_AXES, batch_sharding
from lmc.parallel.mesh import build_mesh, check_mesh, mesh_shape
from lmc.parallel.topologies import MAX_DEVICES, answering_for, card_of, described_devices
from lmc.training import memory
from lmc.training.dry_run import run_on_disk, with_models
from lmc.training.saved_run import open_teacher
from lmc.training.step import Trainer
from lmc.training.traffic import Collective, Program
from lmc.weights.frozen_models import check_teacher, with_teachers_model

log = logging.getLogger(__name__)

PUBLISHED_VOCABULARIES = {"wt103": 267_735, "wt2": 33_278, "ptb": 10_000, "lm1b": 793_470, "enwik8": 204, "text8": 27}
ASSUMED_CHARACTERS = 256
# On a described GPU nothing can be timed, and CUB cannot be asked what room its sort needs.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


@dataclass(frozen=True)
class Verdict:
    """The compiler's word on one device's memory."""

    device: str
    fits: bool
    peak_bytes: int | None  # None if the compiler refused without giving a figure
    capacity_bytes: int | None  # None if it is not known
    advice: tuple[str, ...] = ()
    # On GPUs, for one device and one step:
    scratch_bytes: int | None = None  # the part of the peak that is neither the state nor the batch
    bytes_moved: int | None = None  # read from and written to its memory
    collectives: dict[str, Collective] | None = None


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    active_parameters: int
    trainable_parameters: int
    flops_per_token: int
    tokens_per_step: int
    dtype: str
    mesh: dict[str, int]
    bytes_per_device: dict[str, int]  # exact, but for the activations
    compiled: Verdict | None


def plan(config: Config, mesh: Mesh | AbstractMesh) -> Plan:
    """With a mesh of real or `topology_mesh` devices, the step is also compiled."""
    trainer = planned_trainer(config, mesh)
    config, model, state = trainer.config, trainer.model, trainer.abstract_state
    total, active = count_parameters(model)
    if slots := memory.planned_slots(config):
        log.info("Planning for rows of %s.", ", ".join(f"data.{name}_slots {count}" for name, count in slots.items()))
    flops = flops_per_token(model, config.data.row_length, set(state.trainable), slots) + trainer.frozen_flops()
    return Plan(
        model=describe(model),
        parameters=total,
        active_parameters=active,
        trainable_parameters=sum(leaf.size for leaf in state.trainable.values()),
        flops_per_token=flops,
        tokens_per_step=config.data.batch_size * config.data.row_length,
        dtype=str(config.compute.dtype),
        mesh={name: mesh.shape[name] for name in MESH_AXES},
        bytes_per_device=memory.bytes_per_device(trainer),
        compiled=_verdict(trainer) if isinstance(mesh, Mesh) else None,
    )


def abstract_mesh(config: Config, count: int | None) -> AbstractMesh:
    """The mesh on `count` devices; by default on those here, or on the fewest that it needs if those will not do."""
    whole, needed = math.prod(getattr(config.mesh, name) or 1 for name in MESH_AXES), _fewest_devices(config)
    count = count or (jax.device_count() if jax.device_count() % whole == 0 else whole)
    if not needed <= count <= MAX_DEVICES:
        raise UserError(f"The mesh needs {needed:,} devices or more, and a plan takes {MAX_DEVICES:,} at most")
    shape = mesh_shape(config.mesh, count)
    return AbstractMesh(tuple(shape.values()), tuple(shape))


def topology_mesh(config: Config, topology: str, slices: int = 1) -> Mesh:
    """The mesh on GPUs or a TPU pod that need not exist: programs compile for its devices, but cannot run."""
    devices = described_devices(topology, slices)
    if len(devices) < (needed := _fewest_devices(config)):
        raise UserError(f"The mesh needs {needed} devices, but {topology} has {len(devices)}: shrink the mesh")
    return build_mesh(config.mesh, devices)


def _fewest_devices(config: Config) -> int:
    fixed = set(MESH_AXES) - ({"fsdp", "expert"} if config.mesh.shrink else set())
    return math.prod(getattr(config.mesh, name) or 1 for name in fixed)


def planned_trainer(config: Config, mesh: Any) -> Trainer:
    """The trainer that `lmc train` would build on `mesh`."""
    config, tokenizer = with_models(config)
    check_mesh(config, mesh)
    if isinstance(mesh, Mesh):
        accelerator = mesh.devices.flat[0].platform != "cpu"
    else:
        accelerator = jax.default_backend() != "cpu" or mesh.size > jax.device_count()
    config = config.replace({"optim.epochs": None})
    config = resolve(config, vocab_size=_vocabulary(config, tokenizer), steps_per_epoch=None, accelerator=accelerator)
    teacher = open_teacher(config, run_on_disk(config)) if config.objective.teacher else None
    if teacher:
        check_teacher(config, tokenizer and tokenizer.with_tokens(config.data.special_tokens), teacher, mesh)
    teacher_model = _decoder(with_teachers_model(config, teacher), mesh, training=False) if teacher else None
    return Trainer(config, _decoder(config, mesh), mesh, teacher_model)


def _decoder(config: Config, mesh: Any, training: bool = True) -> Decoder:
    compute = config.compute
    if isinstance(mesh, Mesh):
        usage = replace(training_usage(config, mesh), slots=memory.planned_slots(config), training=training)
        with answering_for(mesh.devices.flat[0]):
            compute = choose_kernels(config, mesh, usage, "plan")
    return Decoder(config.model, config.adapter, compute, config.mesh.microbatches)


def traced_step(trainer: Trainer) -> jax.stages.Traced:
    """The step on abstract arguments, ready to be lowered for any platform."""
    data, sharding = trainer.config.data, batch_sharding(trainer.mesh)
    ids = jax.ShapeDtypeStruct((data.batch_size, data.row_length), np.int32, sharding=sharding)
    model, media = trainer.config.model, {}
    for name, count in memory.planned_slots(trainer.config).items():
        slot = (model.audio.frames, model.audio.mels) if name == "audio" else (*model.image.shape, 3)
        slots = ids.update(shape=(data.batch_size, count, *slot), dtype=np.float32 if name == "audio" else np.uint8)
        media[name] = Media(slots, ids)
    batch = Batch(ids, ids, ids.update(dtype=np.float32), ids, ids, media or None)
    with jax.set_mesh(trainer.mesh), answering_for(trainer.mesh.devices.flat[0]):
        return trainer.step.trace(trainer.abstract_state, batch)


def compiled_step(trainer: Trainer) -> jax.stages.Compiled:
    return traced_step(trainer).lower().compile(UNTUNED if card_of(trainer.mesh.devices.flat[0]) else None)


def _vocabulary(config: Config, base: Tokenizer | None) -> int:
    data = config.data
    if base:
        return base.with_tokens(data.special_tokens).vocab_size
    if config.model.vocab_size:
        return config.model.vocab_size
    if data.bpe_size:
        return data.bpe_size + len(set(data.special_tokens) - {END})
    dataset, path, _ = data.sources[0]
    stored = not data.tokenizer and holds_tokens(dataset, path)
    if stored and (carried := own_tokenizer(data, [open_tokens(path, 1.0, data, False)])):
        return carried.with_tokens(data.special_tokens).vocab_size
    if data.tokenizer not in (None, "char", "byte"):
        return load_tokenizer(data.tokenizer).with_tokens(data.special_tokens).vocab_size
    size = ASSUMED_CHARACTERS if data.tokenizer == "char" else None
    size = size if data.tokenizer else PUBLISHED_VOCABULARIES.get(dataset)
    if size is None:
        return BYTES.with_tokens(data.special_tokens).vocab_size
    log.info("The vocabulary depends on the data, so %s tokens are assumed; model.vocab_size sets it.", f"{size:,}")
    return size + len(data.special_tokens)


def _verdict(trainer: Trainer) -> Verdict:
    device = trainer.mesh.devices.flat[0]
    log.info("Compiling the step for %s. A large model takes minutes.", device.device_kind)
    capacity = memory.capacity(device)
    try:
        compiled = compiled_step(trainer)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        return Verdict(device.device_kind, False, memory.refused_bytes(str(error)), capacity, memory.advice(trainer))
    peak = memory.peak_bytes(compiled, device)
    fits = not (capacity and peak > capacity)
    verdict = Verdict(device.device_kind, fits, peak, capacity, () if fits else memory.advice(trainer))
    if device.platform != "gpu":
        return verdict
    usage: Any = compiled.memory_analysis()
    return replace(verdict, scratch_bytes=usage.temp_size_in_bytes, **vars(Program(compiled.as_text() or "").traffic()))
