"""The base class and value types of the config schemas, and listing their keys."""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

_MAX_FLOAT = 3.4e38  # fp32's largest value, beyond which kernels refuse a number

Count = Annotated[int, Field(ge=1, lt=2**63)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63)]
SmallCount = Annotated[int, Field(ge=1, le=2**16)]  # where each unit costs time or memory
Devices = Annotated[int, Field(ge=1, le=256)]
Workers = Annotated[int, Field(ge=0, le=1024)]
Positive = Annotated[float, Field(gt=0, le=_MAX_FLOAT)]
NonNegative = Annotated[float, Field(ge=0, le=_MAX_FLOAT)]
Limit = Annotated[float, Field(gt=0)]  # only compared with, so that any size works
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
ImageSize = Annotated[int, Field(ge=1, le=8192)]
Text = Annotated[str, Field(min_length=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Patterns = Annotated[list[Text], BeforeValidator(_listed)]


class Section(BaseModel):
    """An immutable group of keys. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    def to_tree(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


def keys_of(schema: type[Section]) -> dict[str, FieldInfo]:
    """Every dotted key that holds a value, over all the alternatives of each section."""
    keys: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        sections = [kind for kind in _alternatives(field.annotation) if _is_section(kind)]
        for section in sections:
            for key, inner in keys_of(section).items():
                # Of the alternatives that share a key, one describes it.
                if inner.description or f"{name}.{key}" not in keys:
                    keys[f"{name}.{key}"] = inner
        if not sections:
            keys[field.alias or name] = field
    return keys


def holds_text(field: FieldInfo) -> bool:
    return set(_alternatives(field.annotation)) - {NoneType} == {str}


def is_nullable(field: FieldInfo) -> bool:
    return NoneType in _alternatives(field.annotation)


def holds_mapping(field: FieldInfo) -> bool:
    return any(get_origin(kind) is dict for kind in _alternatives(field.annotation))


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _alternatives(argument)
    else:
        yield annotation


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)
