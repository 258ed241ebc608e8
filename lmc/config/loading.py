"""From recipes, files and flags to a config: defaults, then files left to right, then flags."""

import argparse
import re
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, get_args, get_origin

from lmc import plugins
from lmc.config import megatron
from lmc.config.aliases import ALIASES, COMMON, HARMLESS, NEMO_KEYS, REFUSED, canonical, spellings
from lmc.config.files import find_config, parse_yaml, read_yaml
from lmc.config.migration import current_options
from lmc.config.schema import Config
from lmc.config.section import choices, plugin_kind, role, validated
from lmc.config.unused_flags import ADAM, AS_FLAGS, reference_flags, without_unused
from lmc.errors import UserError, suggestion

OPTIONS = {name: field for name, field in Config.options() if role(field) != "worked out"}
WORKED_OUT = dict(Config.options()).keys() - OPTIONS.keys()
FIELDS = ChainMap(megatron.FLAGS, plugins.OPTIONS, OPTIONS)  # it grows as plug-ins are loaded
# Every spelling, in canonical form, with the field or the refused flag that it stands for.
NAMES = {canonical(name): name for name in (*FIELDS, *REFUSED)} | {canonical(k): name for k, name in ALIASES.items()}
NAMES |= {f"model.{name}": option for name, option in NAMES.items() if name.startswith(NEMO_KEYS)}
GROUPS = {name.rsplit(".", depth)[0] for name in NAMES for depth in range(1, name.count(".") + 1)}
SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")
# Option -> (the values that do not trigger it; the prefixes of the earlier layers' options that it resets).
SUPERSEDES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "model.attention": (("mla",), ("model.mla.",)),
    "model.positions": (("rope",), ("model.rope.dim",)),
    "optim.name": (("muon",), ("optim.muon_",)),
    "optim.schedule": (("wsd",), ("optim.decay_fraction",)),
    "optim.steps": ((), ("optim.epochs",)),
    "optim.epochs": ((), ("optim.steps",)),
    "optim.accumulate": ((), ("optim.rows_per_device",)),
    "optim.rows_per_device": ((), ("optim.accumulate",)),
    "data.path": ((), ("data.mixture",)),
    "data.mixture": ((), ("data.path",)),
    "data.length": ((), ("data.fit_length",)),
    "run.save_dir": ((), ("run.dir",)),
    **{f"wandb.{name}": ((), ("wandb.enabled",)) for name in ("project", "entity", "group", "name", "tags", "dir")},
}


def _option(name: str) -> str:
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


def unknown(name: str, prefix: str = "") -> UserError:
    known = [*FIELDS, *ALIASES]
    same_leaf = [option for option in OPTIONS if option.endswith("." + canonical(name).rpartition(".")[2])]
    hint = suggestion(prefix + name, [prefix + option for option in known])
    if same_leaf and not (hint and "." in name):
        hint = f" Did you mean {' or '.join(prefix + option for option in same_leaf)}?"
    return UserError(f"Unknown option {prefix}{name[:80]}.{hint}")


def parse_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str], options: Collection[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own arguments, and the values that `argv` gives to `options`, which join the parser as flags."""

    def fail(message: str) -> NoReturn:
        raise UserError(f"{message}. See {parser.prog} --help.")

    parser.error, parser.allow_abbrev = fail, False  # type: ignore[method-assign]
    known = {*options, *REFUSED}
    words = [_respelt(word, following, known) for word, following in zip(argv, [*argv[1:], ""], strict=False)]
    if {"-h", "--help", "--help-all"} & set(words):
        _print_help(parser, options, everything="--help-all" in words)
    named = [word[2:].partition("=")[0] for word in words if word.startswith("--")]
    given = list(dict.fromkeys(name for name in named if name in known))
    for option in given:
        parser.add_argument(f"--{option}", dest=option, nargs=_nargs(option))
    args, extra = parser.parse_known_intermixed_args(words)
    for word in extra:
        if word.startswith("--"):
            name = argv[words.index(word)][2:].partition("=")[0]
            if _option(canonical(name).removeprefix("no_")) in FIELDS.keys() - known:
                fail(f"--{name} does not apply to this command")
            raise unknown(name, "--")
    if extra:
        fail(f"unrecognized arguments: {' '.join(extra)}")
    for name in given:
        if name in REFUSED:
            _refuse(name, getattr(args, name), "--")
    values = flatten({option: getattr(args, option) for option in given if option in FIELDS})
    return args, values | ({AS_FLAGS: flags} if (flags := reference_flags(argv)) else {})


def _nargs(option: str) -> Any:
    if option in REFUSED or accepts(option, bool):
        return "?"
    return "*" if accepts(option, tuple) else None


def _respelt(word: str, following: str, known: Collection[str]) -> str:
    """A flag as the parser spells it. A switch gets its value, or argparse would take the next file's name for that."""
    match = re.fullmatch(r"--([\w.-]+)(=.*)?", word, re.DOTALL)
    if not match:
        return word
    name, value = canonical(match[1]), match[2] or ""
    option = _option(name) or _option(name.removeprefix("no_"))
    is_switch = option in FIELDS and accepts(option, bool) and not value
    if option in known and _option(name):
        return f"--{option}{'=true' if is_switch and following.lower() not in SWITCH_WORDS else value}"
    if option in known and is_switch:
        return f"--{option}=false"
    return f"--{name.replace('_', '-')}{value}"


def _print_help(parser: argparse.ArgumentParser, options: Collection[str], everything: bool) -> NoReturn:
    """With the options by section: all of them, or those that most runs need."""
    parser.usage = parser.usage or parser.format_usage().removeprefix("usage: ").strip()
    groups = {}
    for option in options:
        field, section, names = FIELDS[option], option.partition(".")[0], [option, *spellings(option)]
        if option in megatron.FLAGS:
            section, names = "Megatron's flags", [option.replace("_", "-")]
        if not everything:
            always = section in ("seed", "mesh") or option in plugins.OPTIONS or plugin_kind(field)
            names = [name for name in names if name in COMMON] or ([option] if always else [])
        if not names:
            continue
        text = f"{field.description} ({', '.join(choices(field))})" if choices(field) else str(field.description)
        if field.default is not False and field.default not in (None, "", ()):
            text += f" [{field.default}]"
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        flags, metavar = [f"--{name}" for name in names], "BOOL" if accepts(option, bool) else "X"
        groups[section].add_argument(*flags, nargs=_nargs(option), metavar=metavar, help=text.replace("%", "%%"))
    if groups and not everything:
        parser.add_argument_group(description="--help-all lists every option, by its dotted path in YAML.")
    parser.print_help()
    parser.exit()


def flatten(tree: Mapping[Any, Any], prefix: str = "", skip: Collection[str] = ()) -> dict[str, Any]:
    """Nested or dotted keys, in any spelling, as values by option."""
    values: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + canonical(str(key))
        option, found = _option(name), {}
        if name in skip:
            continue
        if name in GROUPS and (isinstance(value, Mapping) or value is None):
            found = flatten(value or {}, f"{name}.", skip)
            if name.endswith("adapter_tuning"):
                values.setdefault("adapter.kind", "houlsby")
        elif option in REFUSED:
            _refuse(option, str(value))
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


def _refuse(name: str, value: str | None, prefix: str = "") -> None:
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


def merge(layers: Sequence[Mapping[str, Any]], base: Mapping[str, Any] = {}) -> Config:
    """Later layers win, also over the options that they leave no room for, such as a warm-up that outlasts the run.

    `base` has the options of `init.base`, where they are known.
    """
    values: dict[str, Any] = {}
    flags = megatron.given_flags(layers)
    for layer in megatron.expand(flags, layers):
        gone = _superseded(layer, values)
        values = {name: value for name, value in values.items() if not name.startswith(gone)} | layer
    config = validated(Config, without_unused(values, layers, base))
    megatron.check(flags, config)
    return config


def _superseded(layer: Mapping[str, Any], earlier: Mapping[str, Any]) -> tuple[str, ...]:
    dense = str(layer.get("model.moe.experts")) == "0" or layer.get("model.ffn") == "mlp"
    gone = ["model.moe."] if dense else []
    for option, (exceptions, prefixes) in SUPERSEDES.items():
        if layer.get(option) and layer[option] not in exceptions:
            gone += prefixes
    if name := layer.get("optim.name"):
        gone += ADAM if name == "sgd" else ["optim.sgd_momentum"]
    if layer.get("optim.schedule") == "constant":
        gone.append("optim.min_learning_rate")
    values = {**earlier, **layer}
    kind = values.get("model.attention")
    latent = kind == "mla" if kind else any(name.startswith("model.mla.") for name in values)
    # Latent attention rotates beside any positions that there are.
    if "model.rope.dim" in gone and (not latent or layer.get("model.positions") == "none"):
        gone.append("model.rope.")
    with suppress(KeyError, TypeError, ValueError):
        if int(earlier["optim.warmup_steps"]) >= int(layer["optim.steps"]):
            gone.append("optim.warmup_steps")
    return tuple(gone)
