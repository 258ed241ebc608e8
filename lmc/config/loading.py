"""From recipes, files and flags to a config: defaults, then files left to right, then flags."""

import re
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args, get_origin

from lmc import plugins
from lmc.config import megatron
from lmc.config.aliases import ALIASES, HARMLESS, NEMO_KEYS, REFUSED, canonical
from lmc.config.files import find_config, parse_yaml, read_yaml
from lmc.config.migration import current_options
from lmc.config.schema import Config
from lmc.config.section import plugin_kind, role, validated
from lmc.errors import UserError, suggestion

OPTIONS = {name: field for name, field in Config.options() if role(field) != "worked out"}
WORKED_OUT = dict(Config.options()).keys() - OPTIONS.keys()
FIELDS = ChainMap(megatron.FLAGS, plugins.OPTIONS, OPTIONS)  # it grows as plug-ins are loaded
# Every spelling, in canonical form, with the field or the refused flag that it stands for.
NAMES = {canonical(name): name for name in (*FIELDS, *REFUSED)} | {canonical(k): name for k, name in ALIASES.items()}
NAMES |= {f"model.{name}": option for name, option in NAMES.items() if name.startswith(NEMO_KEYS)}
GROUPS = {name.rsplit(".", depth)[0] for name in NAMES for depth in range(1, name.count(".") + 1)}
SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")
# An option, the values at which it does away with what earlier layers gave (None for any), and the names' starts.
SUPERSEDES: dict[str, tuple[tuple[str, ...] | None, tuple[str, ...]]] = {
    "model.moe.experts": (("0",), ("model.moe.",)),
    "model.attention": (("ordinary",), ("model.mla.",)),
    "model.positions": (("sinusoidal", "learned"), ("model.rope.dim",)),
    "optim.name": (("adamw",), ("optim.muon_",)),
    "optim.schedule": (("cosine",), ("optim.decay_fraction",)),
    "optim.steps": (None, ("optim.epochs",)),
    "optim.epochs": (None, ("optim.steps",)),
    "optim.accumulate": (None, ("optim.rows_per_device",)),
    "optim.rows_per_device": (None, ("optim.accumulate",)),
    "data.path": (None, ("data.mixture",)),
    "data.mixture": (None, ("data.path",)),
    "data.length": (None, ("data.fit_length",)),
    "run.save_dir": (None, ("run.dir",)),
    **{f"wandb.{name}": (None, ("wandb.enabled",)) for name in ("project", "entity", "group", "dir")},
}


def _option(name: str) -> str:
    """The option or refused flag that a canonical name stands for, or nothing."""
    plugins.load_installed()
    return NAMES.get(name) or (name if name in plugins.OPTIONS else "")


def accepts(option: str, kind: type | None) -> bool:
    """Whether an option's type is, or includes, `kind`."""
    annotation = FIELDS[option].annotation
    choices = (annotation,) if get_origin(annotation) is tuple else (annotation, *get_args(annotation))
    return any((get_origin(choice) or choice) is (kind or type(None)) for choice in choices)


def unknown(name: str, prefix: str = "") -> UserError:
    known = [*FIELDS, *ALIASES]
    same_leaf = [option for option in OPTIONS if option.endswith("." + canonical(name).rpartition(".")[2])]
    hint = suggestion(prefix + name, [prefix + option for option in known])
    if same_leaf and not (hint and "." in name):
        hint = f" Did you mean {' or '.join(prefix + option for option in same_leaf)}?"
    return UserError(f"Unknown option {prefix}{name[:80]}.{hint}")


def split_flags(argv: Sequence[str], own: Collection[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """The options that `argv` sets, and the other words. Flags in `own` are a command's, and are left among those."""
    values: dict[str, Any] = {}
    words, rest = list(argv), []
    while words:
        word = words.pop(0)
        flag, equals, attached = word[2:].partition("=")
        name = canonical(flag)
        if not word.startswith("--") or name in own:
            rest.append(word)
            continue
        ahead = next((i for i, later in enumerate(words) if later.startswith("--")), len(words))
        negated = _option(name[3:]) if name.startswith("no_") and not equals else ""
        if negated in FIELDS and accepts(negated, bool):
            values[negated] = False
        elif not (option := _option(name)):
            raise unknown(flag, "--")
        elif option in REFUSED:
            _refuse(option, attached if equals else words.pop(0) if ahead else None, "--")
        elif accepts(option, tuple):
            values[option] = [attached] if equals else [words.pop(0) for _ in range(ahead)]
        elif equals:
            values[option] = attached
        elif accepts(option, bool):
            values[option] = words.pop(0) if ahead and words[0].lower() in SWITCH_WORDS else True
        elif ahead:
            values[option] = words.pop(0)
        else:
            raise UserError(f"--{flag} needs a value: {FIELDS[option].description}.")
    return megatron.with_online_evaluation({option: _convert(option, value) for option, value in values.items()}), rest


def flatten(tree: Mapping[Any, Any], prefix: str = "", skip: Collection[str] = ()) -> dict[str, Any]:
    """Nested or dotted keys, in any spelling, as values by option."""
    values: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + canonical(str(key))
        found = {}
        if name in skip:
            continue
        if name in GROUPS and (isinstance(value, Mapping) or value is None):
            found = flatten(value or {}, f"{name}.", skip)
            if name.endswith("adapter_tuning"):
                values.setdefault("adapter.kind", "houlsby")
        elif NAMES.get(name) in REFUSED:
            _refuse(NAMES[name], str(value))
        elif option := _option(name):
            found = {option: _convert(option, value)}
        elif name in GROUPS:
            raise UserError(f"{name} is a group of options, and cannot be set to one value.")
        else:
            raise unknown(name)
        for option in found.keys() & values.keys() - {"adapter.kind"}:
            raise UserError(f"{option} is given twice, in different spellings.")
        values |= found
    return megatron.with_online_evaluation(values)


def _refuse(name: str, value: str | None, prefix: str = "") -> None:
    if value not in (harmless := HARMLESS.get(name, ())):
        problem = f"must be {' or '.join(harmless)}" if harmless else "is not supported"
        raise UserError(f"{prefix}{name} {problem}: {REFUSED[name]}.")


def _convert(option: str, value: Any) -> Any:
    """What pydantic does not do by itself: none, 5e5 as an integer, and the ways to write a list."""
    text = not any(accepts(option, kind) for kind in (int, float, bool, tuple))
    if accepts(option, tuple) and isinstance(value, str | int):
        value = [value]
    if accepts(option, None) and value in ("null", ["null"]) + (() if text else ("none", "None", ["none"])):
        return None
    if kind := plugin_kind(FIELDS[option]):
        for name in value if isinstance(value, list | tuple) else [value] * (value is not None):
            plugins.require(kind, str(name))
    if accepts(option, tuple) and isinstance(value, list) and all(isinstance(item, str) for item in value):
        annotation = str(FIELDS[option].annotation)
        if "tuple[int" in annotation:
            return re.findall(r"[^\s,\[\]]+", " ".join(value))
        if "tuple[str" not in annotation:  # a list of groups, written on the command line as YAML
            parsed = [parse_yaml(item, option) if item.startswith(("{", "[")) else item for item in value]
            return parsed[0] if len(parsed) == 1 and isinstance(parsed[0], list) else parsed
    if accepts(option, int) and isinstance(value, str) and re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", value):
        return int(float(value)) if float(value).is_integer() else value
    return value


def read_options(name: str) -> dict[str, Any]:
    """The options in a file or a recipe. A run's own config.yaml names the folder where the run is now."""
    path = find_config(name)
    tree = read_yaml(path)
    options = current_options(tree, name)
    try:
        values = flatten(options, skip=WORKED_OUT if "format_version" in tree else ())
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if path.name == "config.yaml" and values.get("run.dir") and (path.parent / "checkpoints").is_dir():
        values["run.dir"] = str(path.absolute().parent)
    return values


def merge(layers: Sequence[Mapping[str, Any]]) -> Config:
    """Later layers win, also over the options that they leave no room for, such as a warm-up that outlasts the run."""
    values: dict[str, Any] = {}
    flags = megatron.given_flags(layers)
    for layer in megatron.expand(flags, layers):
        gone = _superseded(layer, values)
        values = {name: value for name, value in values.items() if not name.startswith(gone)} | layer
    config = validated(Config, values)
    megatron.check(flags, config)
    return config


def _superseded(layer: Mapping[str, Any], earlier: Mapping[str, Any]) -> tuple[str, ...]:
    gone: list[str] = []
    for option, (choices, starts) in SUPERSEDES.items():
        if (str(layer.get(option)) in choices) if choices else layer.get(option):
            gone += starts
    if "model.rope.dim" in gone and not _latent({**earlier, **layer}):  # latent attention always rotates
        gone.append("model.rope.")
    with suppress(KeyError, TypeError, ValueError):
        if int(earlier["optim.warmup_steps"]) >= int(layer["optim.steps"]):
            gone.append("optim.warmup_steps")
    return tuple(gone)


def _latent(values: Mapping[str, Any]) -> bool:
    kind = values.get("model.attention")
    return kind == "mla" if kind else any(name.startswith("model.mla.") for name in values)


def load_config(argv: Sequence[str]) -> Config:
    """The config that the arguments of `lmc train` describe."""
    flags, names = split_flags(argv)
    return merge([*map(read_options, names), flags])
