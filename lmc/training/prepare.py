"""From the options that a user gave to a run that can start: its base, its data, its folder and every default."""

import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
from jax.sharding import Mesh

from lmc import plugins
from lmc.config import Config, migration
from lmc.config.identity import identity
from lmc.config.resolve import resolve
from lmc.data.loader import open_data
from lmc.data.opened import Data
from lmc.data.revisions import check_stream_unmoved, pinned_revisions
from lmc.data.tokenizers import Tokenizer, load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.objectives import chosen_objective
from lmc.parallel import hosts
from lmc.parallel.mesh import check_mesh
from lmc.training.default_folder import Start, find_run, new_folder
from lmc.training.fork import forked, kept_copies, open_parent
from lmc.training.history import MODELS, TEACHER
from lmc.training.resume import NEW_RUN, restorable
from lmc.training.saved_run import SavedRun, open_teacher
from lmc.training.state import trainable_names
from lmc.weights.frozen_models import check_teacher
from lmc.weights.init_base import apply_base, apply_saved
from lmc.weights.init_params import unsupplied
from lmc.weights.opening import open_together
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.source import BaseRef, Source
from lmc.weights.storage import locate

log = logging.getLogger(__name__)


def prepare(command: Config, mesh: Mesh) -> Start:
    """Cheap checks come first, since tokenising may be slow."""
    command, resolver = _anchor_paths(command), _Resolver(mesh)
    own, remark = None, None
    if not command.run.fresh and not command.run.dir:
        own, remark = find_run(command, resolver)
    elif not command.run.fresh and hosts.on_leader((folder := RunFolder(str(command.run.dir))).steps):
        own = hosts.together(lambda: SavedRun.open(folder))
    run = own
    if command.run.restore and not (own and own.checkpoint):
        run = hosts.together(lambda: SavedRun.open(restorable(str(command.run.restore))[0]))
    if run and not run.forked_like(command):
        was, now = (each.init.fork or "no run" for each in (run.config, command))
        raise UserError(f"{run.folder.path} was forked from {was}, and this command forks {now}. {NEW_RUN}")
    if command.init.fork and not (run and run.checkpoint):
        return _in_folder(command, _forking(command, resolver), own, remark)

    if run is None and command.init.layers and not command.init.base:
        raise UserError("--lmc-layer-indices chooses layers of a base to redraw: give --init-from, or leave it out.")
    start = resolver(migration.continuing(command, run.config) if run else command, run)
    if run is None:
        _check_frozen(start.config, start.base)
    elif run.checkpoint:
        check_stream_unmoved(start.config.data, run.config.data)
        if start.config.adapter.kind and start.base is None:
            start = _on_own_base(start, run)
        if change := hosts.on_leader(partial(run.outdated_by, command)):
            log.warning("%s, and this run keeps what it began with. A new run needs another --run-dir.", change)
    return _in_folder(command, start, own, remark)


def _forking(command: Config, resolver: "_Resolver") -> Start:
    parent = hosts.together(lambda: open_parent(str(command.init.fork)))
    if command.init.base and not parent.config.init.base:
        raise UserError("--fork-from takes a run's whole state, and --init-from a model's weights: give only one.")
    copies = {} if parent.checkpoint else hosts.together(lambda: kept_copies(command, parent))
    start = resolver(migration.continuing(command, parent.config).replace(copies), parent)
    start = start._replace(config=start.config.replace(parent.own_models(command, copies)))
    if parent.checkpoint and start.config.adapter.kind and start.base is None:
        start = _on_own_base(start, parent)
    return hosts.together(lambda: forked(start, parent))


def _in_folder(command: Config, start: Start, own: SavedRun | None, remark: str | None) -> Start:
    if start.config.run.profile and start.config.run.profile[0] > (start.config.optim.steps or 0):
        raise UserError(f"run.profile starts after the run's last step, {start.config.optim.steps}.")

    path = own.folder.path if own else command.run.dir or hosts.on_leader(lambda: new_folder(command, start))
    start = start._replace(config=start.config.replace({"run.dir": str(locate(path))}))
    if remark and not hosts.on_leader(RunFolder(path).steps):
        log.warning("A new run begins. %s", remark)
    _check_hosts_agree(start)
    return start


class _Resolver:
    """Resolves a command as a new run, or as the continuation of a saved one. Models and data are opened once."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._open_models = mesh, cache(_open_models)
        self._data: dict[Any, Data] = {}
        self._say_once = cache(log.info)  # a command is resolved again for each neighbour that it is tried against

    def __call__(self, command: Config, saved: SavedRun | None) -> Start:
        run = saved if saved and saved.checkpoint else None
        objective = chosen_objective(command.objective)
        config, base, inputs = self._with_models(command, run)
        config = config.replace({"optim.learning_rate": config.optim.learning_rate or objective.learning_rate})
        if saved and command.init.fork:  # the fork itself, or its parent
            seed = saved.config.initial_seed if config.init.seed is None else config.init.seed
            config = config.replace({"init.seed": seed, "init.fork": saved.config.init.fork or command.init.fork})
            inputs = inputs | {"fork": saved.fork}
        check_mesh(config, self._mesh)
        tokenizer = base.tokenizer if base else _own_tokenizer(config, saved if command.init.fork else run)
        if teacher := open_teacher(command, run):
            tokenizer = tokenizer or (None if config.data.tokenizer else teacher.tokenizer)
            if tokenizer:  # before the data is tokenised, where that can be done
                check_teacher(config, tokenizer.with_tokens(config.data.special_tokens), teacher, self._mesh)
            known = BaseRef(teacher.name, teacher.step, hosts.leader_first(teacher.fingerprint))
            config, inputs = config.replace({TEACHER: teacher.name}), inputs | {"teacher": known._asdict()}
        if base and not (config.data.path or config.data.mixture) and config.data.dataset != "mock":
            raise UserError(f"No data is given, and {base.name} names none. Give --dataset and --data-path.")
        earlier = run.config.data if run and run.keeps_revisions(command) else None
        commits = hosts.on_leader(partial(pinned_revisions, config.data, earlier, tokenizer is not None))
        config = config.replace({"data.revisions": commits, "run.plugin_code": _plugin_code(config, run)})
        config = config.replace(_stream_lanes(config, run))
        key = config.data, config.model, tokenizer and tokenizer.fingerprint
        if key not in self._data:
            self._data[key] = hosts.leader_first(
                lambda: open_data(config.data, config.seed, tokenizer, model=config.model, pairs=objective.pairs)
            )
        data = self._data[key]
        config = _resolved(config, data, self._mesh, self._say_once)
        if teacher:
            check_teacher(config, data.tokenizer, teacher, self._mesh)
        return Start(config, base, data, {"data": data.fingerprint} | inputs, teacher)

    def _with_models(self, command: Config, run: SavedRun | None) -> tuple[Config, Source | None, dict[str, Any]]:
        """There is no source where the run has the base's weights itself."""
        if not (run and run.checkpoint and any(run.config.flat()[name] for name in MODELS)):
            return self._open_models(command)
        own = run.own_models(command)
        notes = {name: value for name, value in run.checkpoint.notes.items() if name in ("base", "stands_on")}
        if run.began_like(command):
            return apply_saved(command, run.config), None, notes
        if command.init.fork and run.has_models_of(command):
            return run.on_own_models(command), None, notes
        try:
            config, base, inputs = self._open_models(command.replace(run.openable_models(command)))
        except UserError as error:
            advice = f" To resume the run as it was: lmc train {run.folder.path}" if own or command.run.dir else ""
            raise UserError(f"{error}{advice}") from None
        if "stands_on" in notes:
            config = config.replace(migration.former_tables(command, run.config))
        return (config.replace(own), None, notes) if "init.base" in own else (config.replace(own), base, inputs)


def _open_models(command: Config) -> tuple[Config, Source | None, dict[str, Any]]:
    """Every host opens the commits and the steps that the leader found."""
    first = hosts.together(lambda: apply_base(command) if hosts.is_leader() else None)
    pinned = hosts.gather({name: first[0].flat()[name] for name in MODELS} if first else {})[0]
    config, base = hosts.together(lambda: first or apply_base(command.replace(pinned)))
    if base is None:
        return config, None, {"base": None}
    inputs = {"base": BaseRef(base.name, base.step, hosts.leader_first(base.fingerprint))._asdict()}
    if base.base:  # an adapter that goes on from another stands on that one's base
        inputs["stands_on"] = base.base._asdict()
    return config, base, inputs


def _plugin_code(config: Config, run: SavedRun | None) -> tuple[str, ...]:
    """An edited plug-in makes another run, unless the command is a run's own config, which asks to go on with it."""
    chosen = [entry for part in (config.model, config.objective, config.optim) for entry in part.chosen_plugins()]
    now = tuple(f"{name} {code}" for kind, name in chosen if (code := plugins.entry(kind, name).code))
    if not (run and config.run.plugin_code):
        return now
    if now != config.run.plugin_code:
        log.warning("The code of a plug-in has changed since the run began. It goes on with the new code.")
    return config.run.plugin_code


def _stream_lanes(config: Config, run: SavedRun | None) -> dict[str, int]:
    """A lane for each host that begins the run. The rows depend on the lanes, so the run keeps them."""
    data = config.data
    if data.stream_lanes and data.batch_size % data.stream_lanes:
        raise UserError(f"data.stream_lanes ({data.stream_lanes}) must divide data.batch_size ({data.batch_size}).")
    if data.stream_lanes or not data.streaming:
        return {}
    if run:
        lanes = run.config.data.stream_lanes
    else:
        lanes = math.gcd(jax.process_count(), data.batch_size) if jax.process_count() > 1 else None
    return {"data.stream_lanes": lanes} if lanes else {}


def _own_tokenizer(config: Config, run: SavedRun | None) -> Tokenizer | None:
    """A run's copy of a tokenizer that came from elsewhere. The others are made anew from the data, and so check it."""
    name = config.data.tokenizer
    inherited = config.init.base or config.init.fork
    if run and (inherited or (name not in (None, "char", "byte") and name == run.config.data.tokenizer)):
        return hosts.together(lambda: load_tokenizer(run.folder.tokenizer))
    return None


def _on_own_base(start: Start, run: SavedRun) -> Start:
    """An adapter's frozen weights come from the base that it keeps, or else from the one that it names."""
    assert run.checkpoint
    try:
        source = open_together(f"{run.folder.path}@{run.checkpoint.step}")
    except UserError as error:
        raise UserError(str(error).replace("--base", "--init-from")) from None
    if source.base and "stands_on" not in start.inputs:  # a hub name gains its commit
        start = start._replace(config=start.config.replace({"init.base": source.base.name}))
    return start._replace(base=source)


def _resolved(config: Config, data: Data, mesh: Mesh, say: Callable[[str], None]) -> Config:
    config = config.replace({"data.length": data.config.length, "data.fit_length": config.data.fits_length})
    check_mesh(config, mesh)
    accelerator = mesh.devices.flat[0].platform != "cpu"
    tokens, epoch = data.tokenizer.vocab_size, data.steps_per_epoch
    config = resolve(config, vocab_size=tokens, steps_per_epoch=epoch, accelerator=accelerator, say=say)
    return config.replace(data.layout)


def _anchor_paths(config: Config) -> Config:
    """Make the data's paths absolute, and refuse a start that the run itself would replace."""
    data = config.data.anchored()
    changes: dict[str, Any] = {"data.path": data.path, "data.mixture": data.mixture, "data.valid": data.valid}
    changes |= config.answers.anchored()
    changes |= {f"data.{name}": path for name in ("media_root", "caption_prompts") if (path := getattr(data, name))}
    own = RunFolder(config.run.dir) if config.run.dir else None
    refs = {"init.base": config.init.base, "run.restore": config.run.restore, TEACHER: config.objective.teacher}
    refs["init.fork"] = config.init.fork
    for name, ref in refs.items():
        inside = own and ref and parse_ref(ref)[0].path in (own.path, own.kept_base, own.kept_teacher)
        if inside and (config.run.fresh or name != "run.restore"):
            raise UserError(f"{name} is the run's own folder, which the new run would replace. Give another --run-dir.")
    return config.replace(changes)


def _check_frozen(config: Config, base: Source | None) -> None:
    """An adapter's checkpoint leaves frozen weights out, and random ones that never train are noise."""
    if not config.optim.freeze:
        return
    all_specs = specs(Decoder(config.model, config.adapter))
    frozen = {name for name, spec in all_specs.items() if spec.role != "buffer"} - trainable_names(config, all_specs)
    if base and (lost := frozen & (base.names or set())):
        raise UserError(f"optim.freeze matches {min(lost)}, which belongs to the adapter {base.name}.")
    drawn = {name for name in frozen if all_specs[name].init[0] in ("normal", "uniform")}
    if random := hosts.together(lambda: unsupplied(config, base, drawn)):
        raise UserError(
            f"optim.freeze would keep {min(random)} at random values, as no model supplies it. Name one that does, "
            "with --init-from, --init.image or --init.audio, or let it train: a bare --optim.freeze freezes nothing."
        )


def _check_hosts_agree(start: Start) -> None:
    """Hosts that differ would hang in mismatched programs, or train on different data without a sign."""
    config, (data, weights, teacher) = start.config, start.fingerprints
    shared = ("optim.", "mesh.", "compute.", "run.", "data.eval_", "answers.")
    mine = identity(config) | {name: value for name, value in config.flat().items() if name.startswith(shared)}
    mine |= {"the content of data.path": data, "the weights of init.base": weights, "the teacher's weights": teacher}
    mine |= {"data.valid": list(start.data.valid_sets)}
    first, *others = hosts.gather({name: repr(value) for name, value in mine.items()})
    for number, other in enumerate(others, 1):
        if names := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise UserError(f"Processes 0 and {number} differ in {', '.join(names)}. Give all the same run.")
