"""Options as dataclass fields: the annotation says how a value is read."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

from jobqueue_core.model import Bytes
from jobqueue_core.options.units import is_unlimited, parse_duration, parse_memory, parse_walltime

if typing.TYPE_CHECKING:
    Count = int
    Limit = float
else:
    Count = NewType("Count", int)  # At least one.
    Limit = NewType("Limit", float)  # Zero or more. Infinity is read as None.

Walltime = NewType("Walltime", timedelta)
"""Unlike other times, a bare number means what it does to the batch scheduler."""
Ports = NewType("Ports", range)
Script = NewType("Script", str)
"""Shell code, the only text that may span lines."""


class Gpus(int):
    """A count of GPUs that may name their type."""

    type: str | None = None


@dataclass(frozen=True)
class Field:
    """One option: its name, annotation, default and help."""

    name: str
    type: Any
    default: Any
    help: str


@functools.lru_cache
def _hints_of(options: type) -> dict[str, Any]:
    return typing.get_type_hints(options, include_extras=True)


def fields_of(options: type) -> list[Field]:
    hints = _hints_of(options)
    found = []
    for field in dataclasses.fields(options):
        hint, help_text = hints[field.name], ""
        if typing.get_origin(hint) is Annotated:
            hint, help_text, *_ = typing.get_args(hint)
        default = field.default_factory() if callable(field.default_factory) else field.default
        # Not `is`: a class that reached the watchdog by pickle has copies of MISSING.
        if isinstance(default, type(dataclasses.MISSING)):
            default = dataclasses.MISSING
        found.append(Field(field.name, hint, default, str(help_text)))
    return found


def convert(value: object, hint: Any, bare_walltimes: Sequence[str]) -> Any:
    """``value`` as a ``hint``, or a ValueError that says what would be right."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        problems = []
        for member in arguments:
            if member is not types.NoneType:
                try:
                    return convert(value, member, bare_walltimes)
                except ValueError as problem:
                    problems.append(str(problem))
        raise ValueError(", or ".join(problems))
    if origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).strip().lower():
                return choice
        raise ValueError("write " + " or ".join(map(repr, arguments)))
    if origin in (list, tuple, Sequence):
        items = [convert(item, arguments[0], bare_walltimes) for item in _items(value)]
        return items if origin is list else tuple(items)
    if hint is Walltime:
        return None if is_unlimited(value) else parse_walltime(value, bare_walltimes)
    parse = _PARSERS.get(origin or hint)
    return parse(value) if parse else value


def _items(value: object) -> Iterable[object]:
    # YAML reads {-C bigmem} as a mapping of keys that have no values.
    if isinstance(value, Mapping) and any(each not in (None, "") for each in value.values()):
        raise ValueError("write a list")
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return [item for item in value if item is not None and item != ""]


def _script(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Real):
        raise ValueError("write text")
    if "\0" in str(value):
        raise ValueError("it holds a NUL character")
    return str(value).replace("\r\n", "\n")


def _line(value: object) -> str:
    text = _script(value)
    for character in text:
        if not character.isprintable():
            raise ValueError(f"it holds the control character {character!r}")
    return text


def _path(value: object) -> Path:
    text = _line(value)
    for braced, bare in re.findall(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))", text):
        if (braced or bare) not in os.environ:
            raise ValueError(f"${braced or bare} is not set on this machine")
    return Path(_line(os.path.abspath(os.path.expandvars(os.path.expanduser(text)))))


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("write True or False")
    return word in ("true", "yes", "on", "1")


def _whole(value: object) -> int:
    digits = re.fullmatch(r"\s*([0-9]{1,18})(\.0*)?\s*", str(value))
    if not digits:
        raise ValueError("write a whole number that is not negative")
    return int(digits[1])


def _count(value: object) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,17}(\.0*)?\s*", str(value)):
        raise ValueError("write a whole number of at least 1")
    return _whole(value)


def _gpus(value: object) -> Gpus:
    typed = re.fullmatch(r"\s*([\w.+-]+):([1-9][0-9]{0,17})\s*", str(value), re.A)
    try:
        gpus = Gpus(_whole(typed[2] if typed else value))
    except ValueError:
        raise ValueError("write a whole number, or a type and a number such as 'a100:1'") from None
    gpus.type = typed[1] if typed else None
    return gpus


def _ports(value: object) -> range:
    numbers = re.fullmatch(r"\s*([0-9]{1,5})(?:\s*[:-]\s*([0-9]{1,5}))?\s*", str(value))
    ports = range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1) if numbers else range(0)
    if not ports or ports[-1] > 65535:
        raise ValueError("write a port, or a range such as '9000:9100'")
    return ports


def _real(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError("write a number") from None


def _limit(value: object) -> float | None:
    number = _real(value)
    if not number >= 0:
        raise ValueError("write a number, zero or more")
    return None if math.isinf(number) else number


def _mapping(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("write a mapping")
    return dict(value)


_PARSERS: dict[Any, Callable[[object], Any]] = {
    str: _line,
    Script: _script,
    Path: _path,
    bool: _flag,
    int: _whole,
    Count: _count,
    Gpus: _gpus,
    float: _real,
    Limit: _limit,
    Ports: _ports,
    Bytes: parse_memory,
    timedelta: parse_duration,
    dict: _mapping,
    Mapping: _mapping,
}
