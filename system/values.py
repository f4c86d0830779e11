"""A setting's value from text, by its type, and back."""

from enum import Enum
from types import GenericAlias, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

TRUE, FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def read(kind: Any, text: str) -> Any:
    """Raises ValueError, with what it should have been."""
    origin, parts, word = get_origin(kind) or kind, get_args(kind), text.strip().lower()
    if origin in (Union, UnionType):
        if NoneType in parts and word in ("none", "null"):
            return None
        *others, last = (part for part in parts if part is not NoneType)
        for part in others:
            try:
                return read(part, text)
            except ValueError:
                pass
        return read(last, text)
    if origin in (list, tuple):
        items = [item.strip() for item in text.strip("[]() ").split(",") if item.strip()]
        kinds = parts if len(parts) == len(items) and ... not in parts else parts[:1] * len(items)
        return origin(map(read, kinds or [str] * len(items), items))
    if origin is Literal or issubclass(origin, Enum):
        choices = {written(choice).lower(): choice for choice in parts or kind}
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[word]
    if kind is bool:
        if word not in TRUE + FALSE:
            raise ValueError("true or false")
        return word in TRUE
    if kind not in (int, float):
        return kind(text)
    try:
        number = float(text)  # so that a count may be written as 1e9
    except ValueError:
        raise ValueError("a number") from None
    if kind is int and not number.is_integer():
        raise ValueError("a whole number")
    return kind(number)


def stored(value: Any) -> Any:
    """The value as JSON and YAML hold it."""
    if isinstance(value, list | tuple):
        return [stored(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, str | int | float | NoneType) else str(value)


def written(value: Any) -> str:
    """The value as a flag spells it."""
    value = stored(value)
    return ",".join(map(written, value)) if isinstance(value, list) else str(value)


def kind_of(default: Any) -> Any:
    """The type of a setting that has a default and no annotation."""
    if isinstance(default, tuple | list):
        return GenericAlias(tuple, (kind_of(default[0]) if default else int, ...))
    return int | float | None if default is None else type(default)
