"""What every group of options shares."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo


def option(default: Any, description: str, *, role: str = "identity", **bounds: Any) -> Any:
    """Declare an option that is part of a run's identity, and so is fixed when the run resumes.

    A run saved before the option existed gets its default. So the default must mean what lmc did until then, and
    `resolve` must not replace it.
    """
    return Field(default, description=description, json_schema_extra={"role": role}, **bounds)


def setting(default: Any, description: str, **bounds: Any) -> Any:
    """Declare an option that may change when a run resumes."""
    return option(default, description, role="setting", **bounds)


def worked_out(default: Any, description: str, **bounds: Any) -> Any:
    """Declare a part of a run's identity that lmc works out and saves, and that no user can give."""
    return option(default, description, role="worked out", **bounds)


def role(field: FieldInfo) -> str:
    assert isinstance(field.json_schema_extra, dict)
    return str(field.json_schema_extra["role"])


def choices(field: FieldInfo) -> list[str]:
    """The words that an option takes, if it takes only some."""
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
        from lmc.config.validation import validated

        return validated(type(self), self.flat(given=True) | dict(changes))
