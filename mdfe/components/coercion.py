"""Type coercion and range checks for recipe values from YAML, JSON or Python."""

import functools
import math
from typing import Any, get_args, get_origin

from mdfe.errors import InputError


def coerce_value(key: str, value_type: Any, value: Any) -> Any:
    if type(value) is value_type:
        return value
    if value_type is float and type(value) is int:
        return float(value)
    expects_tuple = get_origin(value_type) is tuple
    if expects_tuple and type(value) in (list, tuple) and {*map(type, value)} <= {get_args(value_type)[0]}:
        return tuple(value)
    from pydantic import ValidationError  # Imported lazily: training with well-typed values must not need it.

    items = value if isinstance(value, list | tuple) else [value]
    if value_type is not bool and any(isinstance(item, bool) for item in items):
        raise InputError(f"{key}: {str(value).lower()} is not possible here")
    try:
        return _get_type_adapter(value_type).validate_python(value)
    except ValidationError as error:
        expected = error.errors()[0]["msg"].removeprefix("Input should be ").split(",")[0].replace("tuple", "list")
        raise InputError(f"{key}: {'an empty value' if value is None else repr(value)} is not {expected}") from None


def require_range(key: str, value: float, low: float, high: float = math.inf, exclude_low: bool = False) -> None:
    if not low <= value <= high or value == math.inf or (exclude_low and value == low):
        bounds = f"{'above' if exclude_low else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
        raise InputError(f"{key}: {value} is impossible; it must be {bounds}")


@functools.cache
def _get_type_adapter(value_type: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(value_type)
