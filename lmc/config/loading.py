"""From the keys and values of a file or a command line, in any spelling, to values by option."""

import re
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

from lmc import plugins
from lmc.config import megatron
from lmc.config.aliases import ALIASES, HARMLESS, NEMO_KEYS, REFUSED, canonical
from lmc.config.files import find_config, parse_yaml, read_yaml
from lmc.config.migration import current_options
from lmc.config.schema import Config
from lmc.config.section import plugin_kind, role
from lmc.errors import UserError, suggestion

OPTIONS = {name: field for name, field in Config.options() if role(field) != "worked out"}
WORKED_OUT = dict(Config.options()).keys() - OPTIONS.keys()
FIELDS = ChainMap(megatron.FLAGS, plugins.OPTIONS, OPTIONS)  # it grows as plug-ins are loaded
# Every spelling, in canonical form, with the field or the refused flag that it stands for.
NAMES = {canonical(name): name for name in (*FIELDS, *REFUSED)} | {canonical(k): name for k, name in ALIASES.items()}
NAMES |= {f"model.{name}": option for name, option in NAMES.items() if name.startswith(NEMO_KEYS)}
GROUPS = {name.rsplit(".", depth)[0] for name in NAMES for depth in range(1, name.count(".") + 1)}


def option_named(name: str) -> str:
    """The option or refused flag that a canonical name stands for, or nothing."""
    plugins.load_installed()
    if name.removeprefix("no_").startswith("objective.") and name not in NAMES:
        plugins.everything("objective")  # The built-in ones import JAX, so their options wait until one is named.
    return NAMES.get(name) or (name if name in plugins.OPTIONS else "")


def accepts(option: str, kind: type | None) -> bool:
    """Whether an option's type is, or includes, `kind`."""
    annotation = FIELDS[option].annotation
    types = (annotation,) if get_origin(annotation) is tuple else (annotation, *get_args(annotation))
    return any((get_origin(each) or each) is (kind or type(None)) for each in types)


def unknown(name: str, prefix: str = "", taken: Collection[str] = FIELDS) -> UserError:
    """It suggests only the options and flags that are `taken` where the name was given."""
    known = [*taken, *(alias for alias, option in ALIASES.items() if option in taken)]
    leaf = "." + canonical(name).rpartition(".")[2]
    same_leaf = [option for option in OPTIONS if option in taken and option.endswith(leaf)]
    hint = suggestion(prefix + name, [prefix + option for option in known])
    if same_leaf and not (hint and "." in name):
        hint = f" Did you mean {' or '.join(prefix + option for option in same_leaf)}?"
    return UserError(f"Unknown option {prefix}{name[:80]}.{hint}")


def flatten(tree: Mapping[Any, Any], prefix: str = "", skip: Collection[str] = ()) -> dict[str, Any]:
    """Nested or dotted keys, in any spelling, as values by option."""
    values: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + canonical(str(key))
        option, found = option_named(name), {}
        if name in skip:
            continue
        if name in GROUPS and (isinstance(value, Mapping) or value is None):
            found = flatten(value or {}, f"{name}.", skip)
            if name.endswith("adapter_tuning"):
                values.setdefault("adapter.kind", "houlsby")
        elif option in REFUSED:
            refuse(option, str(value))
        elif option:
            found = {option: _convert(option, value)}
        elif name in GROUPS:
            raise UserError(f"{name} is a group of options, and cannot be set to one value.")
        else:
            raise unknown(name)
        for repeated in found.keys() & values.keys() - {"adapter.kind"}:
            raise UserError(f"{repeated} is given twice, in different spellings.")
        values |= found
    return megatron.with_online_evaluation(values)


def refuse(name: str, value: str | None, prefix: str = "") -> None:
    harmless = HARMLESS.get(name, ())
    if value not in harmless:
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
