"""Validation of scalar arguments."""

import numbers


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a ValueError that names the argument `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def validate_fraction(name: str, value: object) -> float:
    """Return `value` as a float in [0, 1), or raise a ValueError that names the argument."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {name}={value!r}")
    return float(value)
