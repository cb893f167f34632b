"""Checks on names and numbers. Each error says which argument, what was expected and what came."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def choice(argument: str, name: object, options: Mapping[str, T]) -> T:
    if isinstance(name, str) and name in options:
        return options[name]
    raise ValueError(f"{argument} must be one of {', '.join(map(repr, options))}, got {name!r}")


def one_of(argument: str, name: object, options: Iterable[str]) -> str:
    return choice(argument, name, {option: option for option in options})


def whole(argument: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{argument} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
    return int(value)


def non_negative(argument: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{argument} must be a number, got {value!r}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{argument} must be at least 0 and {limit}, got {value}")
    return float(value)


def positive(argument: str, value: object, below: float = math.inf) -> float:
    if (number := non_negative(argument, value, below)) == 0:
        raise ValueError(f"{argument} must be above 0, got {value}")
    return number
