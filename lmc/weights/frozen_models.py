"""The frozen models that an objective runs beside the one that trains, and the copies of them that a run keeps."""

import dataclasses
import logging
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from jax.sharding import Mesh

from lmc.config import Config
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.parallel.mesh import check_splits
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import Checkpoint, write_params
from lmc.weights.loading import abstract_params
from lmc.weights.opening import on_disk, open_model
from lmc.weights.run_folder import RunFolder, write_run
from lmc.weights.run_status import saved_steps
from lmc.weights.source import Abstract, BaseRef, Source
from lmc.weights.storage import exists, link_or_copy, writing

log = logging.getLogger(__name__)


def with_teachers_model(config: Config, teacher: Source) -> Config:
    """The run's rows, mesh and types around the teacher, for whatever works on a config's model."""
    return config.model_copy(update={"model": teacher.model, "adapter": teacher.adapter})


def check_teacher(config: Config, tokenizer: Tokenizer | None, teacher: Source, mesh: Any) -> None:
    """Refuse a teacher that cannot read the model's rows. A plan may not know the model's `tokenizer`."""
    name, ours, theirs = f"The teacher {teacher.name}", config.model, teacher.model
    if tokenizer and (own := tokenizer.tokens()) != (other := teacher.tokenizer.tokens()):
        first, pair = next((n, pair) for n, pair in enumerate(zip_longest(own, other)) if pair[0] != pair[1])
        here, there = ("absent" if token is None else repr(token) for token in pair)
        raise UserError(
            f"{name} has another vocabulary than {config.init.base or 'the model'}: {len(other):,} tokens against "
            f"{len(own):,}, and token {first:,} is {there} against {here}. Both must give each token the same id. "
            "A new model takes its teacher's tokenizer unless --tokenizer names another."
        )
    longest = max(config.data.row_length, config.data.eval_row_length)
    if theirs.positions == "learned" and longest > (theirs.max_positions or 0):
        raise UserError(f"{name} learned {theirs.max_positions} positions, and rows have {longest}: lower --tgt_len.")
    for kind, tokens in ours.slot_tokens.items():
        shapes = [(x.audio.frames, x.audio.mels) if kind == "audio" else x.image.shape for x in (ours, theirs)]
        if theirs.slot_tokens.get(kind) != tokens or shapes[0] != shapes[1]:
            raise UserError(f"{name} must read {kind} as the model does: in slots of {shapes[0]}, as {tokens} tokens.")
    try:
        check_splits(with_teachers_model(config, teacher), mesh)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def reopen_teacher(folder: RunFolder, known: BaseRef) -> Source:
    """The teacher that a run began with: the copy that it keeps, or else the original if that has not changed."""
    with suppress(UserError, Damaged):
        if exists(folder.kept_teacher):
            kept = open_model(on_disk(folder.kept_teacher, lambda: known))
            # An adapter is kept as a checkpoint, which has checksums of its own and knows its base.
            if kept.base or kept.fingerprint() == known.fingerprint:
                return dataclasses.replace(kept, name=known.name, fingerprint=lambda: str(known.fingerprint))
    try:
        teacher = open_model(known.name)
    except UserError as error:
        hint = "If it has moved, point to it with --teacher."
        raise UserError(f"The teacher of {folder.path} cannot be opened. {error} {hint}") from None
    if teacher.fingerprint() != known.fingerprint:
        raise UserError(f"{known.name} has changed since it taught {folder.path}. Give --teacher the original.")
    return teacher


def keep_teacher(folder: RunFolder, teacher: Source, mesh: Mesh) -> None:
    """All hosts call this. A model on the hub is known by its commit, and is not copied."""
    if teacher.base:
        init = Config().init.replace({"base": teacher.base.name})
        wanted = abstract_params(Decoder(teacher.model, teacher.adapter), mesh)
        own = teacher.read({name: wanted[name] for name in sorted(teacher.names or ())})
        config = Config(model=teacher.model, adapter=teacher.adapter, init=init)
        write_run(folder.kept_teacher, config, teacher.tokenizer, own, like=teacher)
    elif files := teacher.files:

        def copy() -> None:
            log.info("Keeping the teacher in %s.", folder.kept_teacher)
            with writing(folder.path):
                for name, file in files().items():
                    link_or_copy(file, folder.kept_teacher / name)

        hosts.on_leader(copy)


def keep_reference(folder: RunFolder, params: Params) -> None:
    """All hosts call this, with the first values of the weights that the run changes."""
    write_params(folder.kept_reference, params, {}, folder.check_owner)


def has_reference(folder: RunFolder) -> bool:
    return bool(hosts.on_leader(lambda: saved_steps(folder.kept_reference)))


def read_reference(folder: RunFolder, abstract: Abstract) -> Params:
    """Those of the model's parameters in which its reference differs."""
    if not has_reference(folder):
        raise UserError(
            f"{folder.kept_reference} is missing, and held the weights that the run is compared with. Put it back, or "
            "start a new run from this one with --init-from."
        )
    checkpoint = hosts.together(lambda: Checkpoint.open(folder.kept_reference / "0"))
    return checkpoint.read_params({name: abstract[name] for name in sorted(checkpoint.param_names & abstract.keys())})
