"""YAML files: the user's, the recipes, and the resolved config in a run folder."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.reader import ReaderError

from lmc.charsets import encoding_of
from lmc.config.migration import FORMAT_VERSION, current_options
from lmc.config.schema import Config
from lmc.config.section import validated
from lmc.errors import UserError, suggestion

log = logging.getLogger(__name__)

MAX_BYTES = 2**18


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the schema to convert: YAML's own guesses turn `no` and `007` into
    False and 7, yet leave `1e-4` as text. It refuses repeated keys, and aliases that could multiply a file."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="an alias may only repeat a single value", problem_mark=node.start_mark)
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(str(key.value))
        return node


def parse_yaml(content: str | bytes, name: str) -> Any:
    """Bytes are UTF-8 or, with a byte-order mark, UTF-16."""
    try:
        return yaml.load(content, _TextLoader)
    except ReaderError as error:
        raise UserError(f"{name} is not plain UTF-8 text (at position {error.position}): save it as that.") from None
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{name}{f', line {mark.line + 1}' if mark else ''}: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{name} cannot be read as YAML: {error}") from None


def read_yaml(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) <= limit and json.detect_encoding(content) == "utf-8":
        with suppress(UnicodeError):  # The parser says where.
            return _mapping(content.decode(encoding_of([content], str(path))), str(path), limit)
    return _mapping(content, str(path), limit)


def _mapping(content: str | bytes, name: str, limit: int = MAX_BYTES) -> dict[str, Any]:
    if len(content) > limit:
        raise UserError(f"{name} is over {limit // 1024:,} KiB, the limit for a YAML file.")
    tree = parse_yaml(content, name)
    if not isinstance(tree, dict | None):
        raise UserError(f"{name} must hold 'key: value' lines.")
    return tree or {}


def recipes() -> dict[str, Path]:
    """An installed lmc holds them inside the package, and a clone beside it."""
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file, or else the recipe of that name, or else the config in a run's folder."""
    known = recipes()
    if os.path.exists(name) and not os.path.isdir(name):
        if Path(name).suffix.lower() not in ("", ".yaml", ".yml", ".json"):
            raise UserError(f"{name} is not a .yaml file of options. For data, --data-path takes one file or folder.")
        return Path(name)
    if name in known:
        if Path(name, "config.yaml").is_file():
            log.info("%s is the recipe. The run of that name is ./%s", name, name)
        return known[name]
    if Path(name, "config.yaml").is_file():
        return Path(name, "config.yaml")
    if Path(name.rpartition("@")[0] or name, "config.yaml").is_file():
        raise UserError(f"A run's options are those of all its steps: drop the @, or give --fork-from {name}.")
    raise UserError(f"{name} is neither a file nor a recipe.{suggestion(name, known)} Recipes: {', '.join(known)}.")


def dump_config(config: Config) -> str:
    """Every option, defaults included, so that the file means the same if a default ever changes."""
    tree = config.replace(config.implied() | {"run.fresh": False}).model_dump(mode="json")
    for name, modality in (("image", config.model.image), ("video", config.model.image), ("audio", config.model.audio)):
        if not modality.on and getattr(config.model, name) == getattr(Config().model, name):
            del tree["model"][name]
    return yaml.safe_dump({"format_version": FORMAT_VERSION} | tree, sort_keys=False, allow_unicode=True)


def saved_tree(content: str | bytes, name: str) -> dict[str, Any]:
    """What a run's config.yaml holds, as text and as it is spelt today."""
    tree = _mapping(content, name)
    if "format_version" not in tree:
        raise UserError(f"{name} was not written by a run, as it has no format_version. Give a run its own folder.")
    return current_options(tree, name)


def parse_saved_config(content: str | bytes, name: str) -> Config:
    options = saved_tree(content, name)
    try:
        return validated(Config, options)
    except UserError as error:
        raise UserError(f"{name} is damaged, or comes from a newer lmc:\n{error}") from None
