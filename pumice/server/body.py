"""From a request's bytes to a checked object. Every refusal names the field at fault."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from pumice.server.errors import ApiError, FieldError
from pumice.server.limits import MAX_ITEMS, MAX_NESTING

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a million wrong items cost one error
Path = tuple[str | int, ...]


class Fields(BaseModel):
    """A JSON object in a request. Unknown fields and nulls are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True)

    # Fields of other servers that would change the answer, each with the values that would not.
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if missing := cls.missing_key(data):
            raise ValueError(f"needs {missing}")
        given = {name: whole(value) for name, value in data.items() if value is not None}
        for name, value in given.items():
            if name in cls.refused and value not in cls.refused[name]:
                neutral = "".join(f" or set it to {json.dumps(value)}" for value in cls.refused[name][:1])
                raise FieldError(name, f"is not supported; leave it out{neutral}")
        return given

    @classmethod
    def missing_key(cls, data: dict[str, Any]) -> str | None:
        """A key that may be null but not absent: then it was misspelt, and its text would be lost."""
        return None

    @classmethod
    def from_json(cls, raw: bytes) -> Self:
        try:
            data = json.loads(raw)
        except RecursionError:
            raise ApiError(400, f"the body is nested more than {MAX_NESTING} levels deep") from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise ApiError(400, "the body must be a JSON object")
        return cls.from_data(data)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        check_values(data, ())
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise explain(error.errors(include_url=False, include_input=False), data) from None


def whole(value: object) -> object:
    """JSON has one kind of number, so 100.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def check_values(container: dict[str, Any] | list[Any], path: Path) -> None:
    """Refuses what Python's parser lets through and nothing downstream can handle."""
    if len(path) >= MAX_NESTING:
        raise FieldError(spell(path[:3]), f"is nested more than {MAX_NESTING} levels deep")
    if len(container) > MAX_ITEMS:
        raise FieldError(spell(path) or "body", f"has more than {MAX_ITEMS} items")
    if isinstance(container, list) and set(map(type, container)) <= {int}:  # token ids, at C's speed
        return
    entries: Iterable[tuple[str | int, object]] = (
        container.items() if isinstance(container, dict) else enumerate(container)
    )
    for key, value in entries:
        if isinstance(key, str) and not is_unicode(key):
            raise FieldError(spell(path) or "body", "a key holds a lone surrogate, which is not text")
        if isinstance(value, str):
            if not is_unicode(value):
                raise FieldError(spell((*path, key)), "holds a lone surrogate, which is not text")
        elif isinstance(value, (dict, list)):
            check_values(value, (*path, key))
        elif isinstance(value, float) and not math.isfinite(value):
            raise FieldError(spell((*path, key)), "must be a finite number")


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def explain(errors: list[ErrorDetails], data: object) -> FieldError:
    """A field with several forms fails once for each: the form that got deepest is the one that was meant."""
    located = [(locate(error, data), error) for error in errors]
    first = located[0][0]
    path = max((path for path, _ in located if path[: len(first)] == first), key=len)
    problems = list(dict.fromkeys(describe(error) for at, error in located if at == path))
    return FieldError(spell(path), " or ".join([problems[0], *(p.removeprefix("should be ") for p in problems[1:])]))


def locate(error: ErrorDetails, data: Any) -> Path:
    """The error's place in the request, without the names that pydantic adds for the members of a union."""
    path = []
    for step in error["loc"]:
        is_index = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if is_index or (isinstance(data, dict) and step in data):
            path.append(step)
            data = data[step]
    if error["type"] == "missing" and path[-1:] != [error["loc"][-1]]:
        path.append(error["loc"][-1])
    return tuple(path)


def describe(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "should be an object"
    if error["type"] == "missing":
        return "is required"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" after validation", "")
    return message[0].lower() + message[1:]


def spell(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.64}" for step in path).removeprefix(".")
