"""The tables of formats, layers, objectives, optimisers, families and probes, and the one way into them.

A built-in entry is a file in its kind's package, named after it, that calls `register` as a user's plug-in does. This
module imports those files only when an entry is needed, so checking a name does not load JAX.
"""

import ast
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lmc.errors import UserError, suggestion

ENTRY_POINTS = "lmc.plugins"
T = TypeVar("T")


class Kind(NamedTuple):
    package: str  # of the built-in entries
    section: str | None  # of the config, where the entries' options go


KINDS = {
    "format": Kind("lmc.data.formats", "data"),
    "attention": Kind("lmc.model.attention", "model"),
    "ffn": Kind("lmc.model.ffn", "model"),
    "objective": Kind("lmc.objectives", "objective"),
    "optimizer": Kind("lmc.training.optimizers", "optim"),
    "probe": Kind("lmc.training.probes", "run"),
    "family": Kind("lmc.weights.families", None),
}


class Plugin(NamedTuple):
    value: Any
    options: Any  # a subclass of `Section`, or None
    code: str  # a hash of where a user's entry is defined; empty for a built-in one


TABLES: dict[str, dict[str, Plugin]] = {kind: {} for kind in KINDS}
OPTIONS: dict[str, Any] = {}  # the fields of all entries' options, by dotted name


def register(kind: str, name: str, options: Any = None) -> Callable[[T], T]:
    """A decorator that adds its subject to a table. The fields of `options` join that kind's section of the config."""
    if kind not in KINDS:
        raise UserError(f"There is no kind of plug-in called {kind}. The kinds are {', '.join(KINDS)}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"A plug-in's name is of small letters, digits and underscores; got {name!r}.")
    package, section = KINDS[kind]
    if options and not section:
        raise UserError(f"A {kind} takes no options.")

    def add(value: T) -> T:
        if name in TABLES[kind] and _origin(TABLES[kind][name].value) != _origin(value):
            raise UserError(f"The {kind} {name} is already registered, by {_origin(TABLES[kind][name].value)}.")
        if name in _built_in(kind) and f"{package}.{name}" not in sys.modules:
            raise UserError(f"The {kind} {name} is built in: give yours another name.")
        if options:
            OPTIONS.update(options.plugged_into(section, f"With the {kind} {name}", fixed=kind != "probe"))
        TABLES[kind][name] = Plugin(value, options, "" if name in _built_in(kind) else _code_hash(value))
        return value

    return add


def names(kind: str) -> list[str]:
    load_installed()
    return sorted({*_built_in(kind), *TABLES[kind]})


def require(kind: str, name: str) -> None:
    if name not in (known := names(kind)):
        raise UserError(
            f"There is no {kind} called {name[:80]} here, only {', '.join(known) or 'none'}.{suggestion(name, known)} "
            "If it is a plug-in, install its package or give --plugin FILE.py."
        )


def entry(kind: str, name: str) -> Plugin:
    require(kind, name)
    if name not in TABLES[kind]:
        importlib.import_module(f"{KINDS[kind].package}.{name}")
    return TABLES[kind][name]


def find(kind: str, name: str) -> Any:
    return entry(kind, name).value


def everything(kind: str) -> dict[str, Any]:
    return {name: find(kind, name) for name in names(kind)}


def load(source: str) -> None:
    """Import a module or a file that the user has named. Nothing that a run or a model names is ever imported."""
    if not source.endswith(".py"):
        try:
            importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import the plug-in {source}: {error}.") from None
        return
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"The plug-in {source} does not exist.")
    spec: Any = importlib.util.spec_from_file_location(f"lmc_plugin_{path.stem}", path)
    if getattr(sys.modules.get(spec.name), "__file__", None) != str(path):
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


@functools.cache
def installed() -> list[importlib.metadata.EntryPoint]:
    return list(importlib.metadata.entry_points(group=ENTRY_POINTS))


def load_installed() -> None:
    for entry_point in installed():
        if entry_point.module not in sys.modules:
            entry_point.load()


@functools.cache
def _built_in(kind: str) -> list[str]:
    folder = Path(__file__).parent.joinpath(*KINDS[kind].package.split(".")[1:])
    return [module.name for module in pkgutil.iter_modules([str(folder)]) if not module.name.startswith("_")]


def _code_hash(value: Any) -> str:
    """Of the file or the notebook's cell, without its comments and layout."""
    for function in filter(inspect.isfunction, [value, *getattr(value, "__dict__", {}).values()]):
        with suppress(OSError, SyntaxError):
            code = ast.unparse(ast.parse("".join(inspect.findsource(function)[0])))
            return hashlib.sha256(code.encode()).hexdigest()[:8]
    return ""


def _origin(value: Any) -> str:
    """A notebook's cell may run twice, and so define the same thing again."""
    return str(getattr(value, "__module__", type(value).__module__))
