"""JSON schemas of what Python types hold once they are validated and made plain.

Pydantic's own schemas say what may be sent: they use aliases, call a decimal a text, and know
nothing of what a validator returns.
"""

import dataclasses
from collections import abc, deque
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import pydantic
from pydantic import BaseModel, RootModel, v1
from typing_extensions import is_typeddict

from mpr.conversations.schemas import type_of
from mpr.conversations.values import plain_default
from mpr.records import Json

NO_DEFAULT: Any = object()
_TEXTS = (str, bytes, date, time, timedelta, PurePath, UUID, pydantic.AnyUrl, pydantic.EmailStr)
_SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, v1.SecretStr, v1.SecretBytes)
_SCALARS: list[tuple[tuple[type, ...], str]] = [
    ((NoneType,), "null"),
    ((bool,), "boolean"),
    ((int,), "integer"),
    ((float, Decimal, Fraction), "number"),
    (_TEXTS, "string"),
]
_LISTS = (list, set, frozenset, tuple, deque, abc.Sequence, abc.Set, abc.Iterable, abc.Generator)
_CHANGING = ("AfterValidator", "WrapValidator", "PlainValidator", "SkipValidation")


class Field(NamedTuple):
    annotation: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str | None = None
    changed: bool = False
    """A validator may return another type."""


def fields_of(model: type[BaseModel] | type[v1.BaseModel]) -> dict[str, Field]:
    if issubclass(model, v1.BaseModel):
        return {
            name: Field(
                field.annotation,
                field.required is True,
                NO_DEFAULT if field.required is True or field.default_factory else field.default,
                field.field_info.description,
                bool(model.__post_root_validators__)
                or any(not each.pre for each in field.class_validators.values()),
            )
            for name, field in model.__fields__.items()
        }
    if not model.__pydantic_complete__:
        model.model_rebuild(raise_errors=False)
    changed = _validated(model)
    return {
        name: Field(
            field.rebuild_annotation(),
            field.is_required(),
            NO_DEFAULT if field.is_required() or field.default_factory else field.default,
            field.description,
            bool(changed & {name, "*"}),
        )
        for name, field in model.model_fields.items()
    }


def takes_extras(model: type[BaseModel] | type[v1.BaseModel]) -> bool:
    if issubclass(model, v1.BaseModel):
        return model.__config__.extra == "allow"
    return model.model_config.get("extra") == "allow"


def schema_of(fields: dict[str, Field], extras: bool) -> Json:
    writer = _Writer()
    return writer.record(fields, extras) | {"$defs": writer.definitions}


def hints_of(thing: Any) -> dict[str, Any]:
    with suppress(Exception):  # An annotation in quotes can be any expression.
        return get_type_hints(thing, include_extras=True)
    return {}


def _validated(kind: type) -> set[str]:
    """The fields that a validator sees last. One on the whole model may set any of them."""
    found = getattr(kind, "__pydantic_decorators__", None)
    if found is None:
        return set()
    whole = [*found.model_validators.values(), *found.root_validators.values()]
    if any(each.info.mode != "before" for each in whole):
        return {"*"}
    single = [*found.field_validators.values(), *found.validators.values()]
    return {name for each in single if each.info.mode != "before" for name in each.info.fields}


class _Writer:
    def __init__(self) -> None:
        self.definitions: Json = {}

    def record(self, fields: dict[str, Field], extras: bool) -> Json:
        return {
            "type": "object",
            "properties": {name: self._field(field) for name, field in fields.items()},
            # One that a factory fills is always there.
            "required": [
                name
                for name, field in fields.items()
                if field.required or field.default is NO_DEFAULT
            ],
            "additionalProperties": extras,
        }

    def _field(self, field: Field) -> Json:
        schema = self._type(field.annotation)
        if field.changed:
            # Whatever a validator makes of a secret is still one.
            secret = any("format" in each for each in (schema, *schema.get("anyOf", ())))
            schema = {"format": "password"} if secret else {}
        if field.default is not NO_DEFAULT:
            schema = schema | {"default": plain_default(field.default)}
        return schema | {"description": field.description} if field.description else schema

    def _type(self, annotation: Any) -> Json:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return {} if any(map(_changes, args[1:])) else self._type(args[0])
        if origin in (Union, UnionType):
            return {"anyOf": [self._type(each) for each in args]}
        if origin is Literal:
            return _one_of(args)
        if getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
            return self._type(args[0])
        if not isinstance(origin, type):
            return {}
        if issubclass(origin, Enum):
            return _one_of(origin)
        if issubclass(origin, _SECRETS):
            return {"type": "string", "format": "password"}
        if origin in _LISTS:
            kinds = [each for each in args if each is not ...] if origin is tuple else args[:1]
            return {"type": "array", "items": {"anyOf": [self._type(each) for each in kinds]}}
        if origin in (dict, abc.Mapping, abc.MutableMapping):
            return {"type": "object", "additionalProperties": self._type(args[-1]) if args else {}}
        for classes, kind in _SCALARS:
            if issubclass(origin, classes):
                return {"type": kind}
        key = str(id(origin))
        if key not in self.definitions:
            self.definitions[key] = {}
            self.definitions[key] = self._class(origin)
        return {"$ref": f"#/$defs/{key}"}

    def _class(self, kind: type) -> Json:
        if issubclass(kind, BaseModel | v1.BaseModel):
            fields = fields_of(kind)
            if issubclass(kind, RootModel) or "__root__" in fields:
                return self._field(*fields.values())
            return self.record(fields, takes_extras(kind))
        hints = hints_of(kind)
        if dataclasses.is_dataclass(kind):
            changed = {"*"} if hasattr(kind, "__post_init__") else _validated(kind)
            names = [field.name for field in dataclasses.fields(kind)]
            fields = {n: Field(hints.get(n), True, changed=bool(changed & {n, "*"})) for n in names}
            return self.record(fields, False)
        if is_typeddict(kind) and hints:
            needed = getattr(kind, "__required_keys__", ())
            fields = {
                name: Field(hint, True) if name in needed else Field(hint, False, None)
                for name, hint in hints.items()
            }
            return self.record(fields, False)
        return {}


def _changes(note: Any) -> bool:
    if type(note).__name__ in _CHANGING:
        return True
    if isinstance(note, pydantic.fields.FieldInfo):
        return any(map(_changes, note.metadata))
    ours = type(note).__module__.startswith("pydantic") and type(note).__name__ != "_Pipeline"
    return hasattr(note, "__get_pydantic_core_schema__") and not ours


def _one_of(choices: abc.Iterable[Any]) -> Json:
    values = [plain_default(each) for each in choices]
    return {"type": sorted({type_of(value) for value in values}), "enum": values}
