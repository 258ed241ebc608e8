"""What every group of options shares."""

import fnmatch
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

from lmc import plugins
from lmc.config.aliases import with_spellings
from lmc.errors import UserError

S = TypeVar("S", bound="Section")
Options = Mapping[str, Any]  # values by dotted name


def option(default: Any, description: str, *, role: str = "identity", kind: str | None = None, **bounds: Any) -> Any:
    """Declare an option that is part of a run's identity, and so is fixed when the run resumes.

    With `kind`, it names entries of that table of `lmc.plugins`. The `role` "worked out" is for a value that lmc
    works out and saves, and that no user can give.

    A run saved before the option existed gets its default. So the default must mean what lmc did until then, and
    `resolve` must not replace it.
    """
    return Field(default, description=description, json_schema_extra={"role": role, "kind": kind}, **bounds)


def setting(default: Any, description: str, **bounds: Any) -> Any:
    """Declare an option that may change when a run resumes."""
    return option(default, description, role="setting", **bounds)


def _notes(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def role(field: FieldInfo) -> str:
    return str(_notes(field).get("role", "identity"))


def plugin_kind(field: FieldInfo) -> str | None:
    return _notes(field).get("kind")


def choices(field: FieldInfo) -> list[str]:
    """The words that an option takes, if it takes only some."""
    if kind := plugin_kind(field):
        return plugins.names(kind)
    kinds = (field.annotation, *get_args(field.annotation))
    return [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]


class Section(BaseModel):
    """A frozen, hashable group of options, in which an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("this is not an on/off option")
        return value

    @field_validator("*")
    @classmethod
    def _text_has_no_null(cls, value: Any) -> Any:
        if any(isinstance(item, str) and "\0" in item for item in (value if isinstance(value, tuple) else [value])):
            raise ValueError("this cannot hold a null character")
        return value

    @classmethod
    def options(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every option in and below this section, by dotted name."""
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield from field.default.options(f"{prefix}{name}.")
            else:
                yield prefix + name, field

    def flat(self, *, given: bool = False) -> dict[str, Any]:
        """Values by dotted name; with `given`, only those that were set rather than left at their default."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Section):
                values |= {f"{name}.{key}": inner for key, inner in value.flat(given=given).items()}
            elif not given or name in self.model_fields_set:
                values[name] = value
        return values

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with `changes`, given by dotted name. An invalid result is a `UserError`."""
        return validated(type(self), self.flat(given=True) | dict(changes))

    def refuse_unused(self, prefix: str, *needs: tuple[str, Any, str]) -> None:
        """Refuse an option that is off its default but would change nothing.

        Each of `needs` is patterns of names below `prefix`, whether those options have an effect, and what that takes.
        """
        values = self.flat()
        changed = [name for name, field in self.options() if values[name] != field.default]
        for patterns, met, need in needs:
            unused = [name for pattern in patterns.split() for name in fnmatch.filter(changed, pattern)]
            if unused and not met:
                raise ValueError(f"{prefix}{unused[0]} would change nothing: it needs {need}")

    def field(self, name: str) -> FieldInfo:
        return type(self).model_fields[name]

    @classmethod
    def plugged_into(cls, section: str, owner: str, fixed: bool) -> dict[str, FieldInfo]:
        """This class's fields as a plug-in's options in `section`. None is part of the identity unless `fixed`."""
        host = next(host for host in OpenSection.__subclasses__() if host.section == section)
        fields = {}
        for name, original in cls.model_fields.items():
            if name in host.model_fields:
                raise UserError(f"{section}.{name} is an option of lmc: give the plug-in's another name.")
            if original.is_required() or isinstance(original.default, Section):
                raise UserError(f"{section}.{name} must be one value or a tuple, with a default.")
            field = fields[f"{section}.{name}"] = copy(original)
            field.description = f"{owner}: {original.description or name}"
            field.json_schema_extra = {"role": role(original) if fixed else "setting"}
        return fields


class OpenSection(Section):
    """A section that chooses plug-ins, and holds their options beside its own.

    Where a chosen plug-in is missing, the options are kept unchecked. So a model opens without its optimiser's plug-in.
    """

    model_config = ConfigDict(extra="allow")
    section: ClassVar[str]

    def chosen_plugins(self) -> list[tuple[str, str]]:
        """The kind and name of each."""
        chosen = []
        for name, field in type(self).model_fields.items():
            if (kind := plugin_kind(field)) and (value := getattr(self, name)):
                chosen += [(kind, entry) for entry in (value if isinstance(value, tuple) else [value])]
        return chosen

    def options_of(self, kind: str, name: str) -> Any:
        """A plug-in's options as an instance of its own class, or None if it has none."""
        if kind == "objective" and name in plugins.names(kind):
            plugins.entry(kind, name)  # A built-in one may not have been imported yet.
        options = plugins.TABLES[kind][name].options if name in plugins.TABLES[kind] else None
        given = self.model_extra or {}
        return options and options(**{key: given[key] for key in options.model_fields if key in given})

    def plugin_values(self) -> dict[str, Any]:
        """The options of the chosen plug-ins, defaults included."""
        values, owners = {}, dict[str, tuple[type, str]]()
        for kind, name in self.chosen_plugins():
            options = self.options_of(kind, name)
            for key, value in options or ():
                owner, other = owners.setdefault(key, (type(options), name))
                if owner is not type(options):
                    raise UserError(f"Both {other} and {name} have an option {self.section}.{key}: rename one.")
                values[key] = value
        return values

    def field(self, name: str) -> FieldInfo:
        owners = [type(self), *(type(self.options_of(*chosen)) for chosen in self.chosen_plugins())]
        found = (getattr(owner, "model_fields", {}).get(name) for owner in owners)
        return next(filter(None, found), FieldInfo(default=None))

    @model_validator(mode="after")
    def _check_plugin_options(self) -> Self:
        given = self.model_extra
        if not given or any(name not in plugins.names(kind) for kind, name in self.chosen_plugins()):
            return self
        try:
            values = self.plugin_values()
        except ValidationError as error:
            raise ValueError(f"{self.section}.{_describe(error.errors(include_url=False)[0])}") from None
        for name in list(given):
            field = plugins.OPTIONS.get(f"{self.section}.{name}")
            if name in values:
                given[name] = values[name]
            elif field is None:
                raise ValueError(f"{self.section}.{name}: no such key")
            elif str(given.pop(name)).lower() != str(field.default).lower():
                raise ValueError(f"{self.section}.{name} would change nothing. {field.description}")
        return self


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def validated(section: type[S], flat: Mapping[str, Any]) -> S:
    """From dotted names and raw values to a checked section, or to a message that names the option."""
    try:
        return section.model_validate(nested(flat))
    except ValidationError as error:
        problems = dict.fromkeys(map(_describe, error.errors(include_url=False)))
        raise UserError(with_spellings("\n".join(problems))) from None


def _describe(problem: Any) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return message if "." in message.split()[0] or not name or name in message else f"{name}: {message}"
    if problem["type"] in ("extra_forbidden", "missing"):
        return f"{name}: {'no such key' if problem['type'] == 'extra_forbidden' else 'this key is required'}"
    got = "the value is empty" if problem["input"] in (None, "") else f"got {str(problem['input'])[:80]!r}"
    return f"{name}: {message[0].lower()}{message[1:]}; {got}"
