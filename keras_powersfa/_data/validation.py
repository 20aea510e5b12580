"""Validation of scalar arguments. Each error is a `ValueError` that names the argument."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import SupportsFloat


def validate_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int from `minimum` to `maximum`."""
    if isinstance(value, Integral) and type(value) is not bool and minimum <= int(value) <= maximum:
        return int(value)
    limits = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
    raise ValueError(f"`{name}` must be an integer {limits}. Received: {name}={value!r}")


def validate_real(name: str, value: object, interval: str) -> float:
    """Return `value` as a float in `interval`, which is written like "[0, 1)" or "(0, inf)"."""
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, SupportsFloat) else math.nan
    is_closed_end = (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")
    if not (low < number < high or is_closed_end):
        raise ValueError(f"`{name}` must be a number in {interval}. Received: {name}={value!r}")
    return number


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")
