"""Mappings under `vary` that are another tool's range or list. Read as named choices, they would train its bounds."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdfe.datasets.readers.columns import normalize_column_words
from mdfe.errors import InputError

RANGE_KEYS = ("low", "high", "log", "step")
MAX_LISTED_VALUES = 30

# Field names by role, as `_normalize_name` spells them.
_ROLE_PATTERNS = {
    "low": r"lo|lb|(low|lower|min|minimum|start)(val|value|bound|limit)?|begin|from",
    "high": r"hi|ub|(high|upper|max|maximum|stop|end)(val|value|bound|limit)?|to",
    "step": r"q|steps?ize|step|stride|increment|by|interval|quantization|quantum|resolution",
    "count": r"n|num|count|steps|points|samples|(n|num)(steps|points|samples|values)",
    "bounds": r"bounds|a?range|limits|between|q?(log)?(uniform|randint)(int|values)?|(lin|log|geom)space|int|float",
    "values": r"vals?|(discrete|allowed|possible)?values?|choices?|options|categories|categorical|grid|gridsearch|list"
    r"|sequence|enum|items|elements|candidates|levels|(one|any)of|(search)?space",
    "scale": r"log(scale|arithmic)?|dist(ribution)?|prior|sampling|sampler|type|kind|(scale|scaling)(type)?",
    "moment": r"mu|sigma|mean|std|sd|stddev|loc|radius",
}
_BOUND_WORDS = {"min": "low", "lower": "low", "max": "high", "upper": "high"}  # Within a name, as in `lr_min`.
# Together with `low` and `high`, only these words name a further choice. Any other may be a range's option.
_LEVEL_NAME = re.compile(
    r"(very|extra|ultra)?(low|high)(er|est)?|mid|middle|med|medium|moderate|normal|standard|none|off|zero|tiny|huge|"
    r"extreme|paper|baseline|reference"
)


def reject_foreign_range(key: str, mapping: object) -> None:
    """Raise `InputError` with our spelling if `mapping` is a mapping with another tool's range or list fields."""
    if not isinstance(mapping, Mapping) or not (foreign_names := _find_foreign_range_fields(mapping)):
        return
    spelling = _translate_range_to_native_syntax(mapping) or "{low: LOW, high: HIGH}, or a list of values"
    design_hint = " (a range needs `design: optimize`)" * spelling.startswith("{")
    if key == "milestones" and design_hint:
        spelling = f"[{spelling}, ...], with a range per milestone"
    names = ", ".join(f"`{name}`" for name in foreign_names)
    raise InputError(
        f"{key}: a mapping with {names} is another tool's syntax; write {key}: {spelling}{design_hint}. "
        "If these are names of choices, rename them"
    )


def _normalize_name(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _classify_range_field_name(name: Any) -> str | None:
    roles = [role for role, pattern in _ROLE_PATTERNS.items() if re.fullmatch(pattern, _normalize_name(name))]
    roles += [_BOUND_WORDS[word] for word in normalize_column_words(str(name)).split() if word in _BOUND_WORDS]
    return roles[0] if roles else None


def _find_foreign_range_fields(mapping: Mapping[Any, Any]) -> list[str]:
    has_both_bounds = {"low", "high"} <= {_normalize_name(name) for name in mapping}
    own_keys = RANGE_KEYS if has_both_bounds else set(RANGE_KEYS) - {"step"}
    names = {str(name): value for name, value in mapping.items() if str(name).strip().lower() not in own_keys}
    if has_both_bounds and _is_numeric(next(iter(mapping.values()))):
        return [name for name in names if not _LEVEL_NAME.fullmatch(_normalize_name(name))]
    return [name for name, value in names.items() if _is_range_field(name, value)]


def _is_range_field(name: str, value: Any) -> bool:
    """`{max: MaxPool}` and `{lower: [conv2_1]}` are named choices, because a bound is a number."""
    role = _classify_range_field_name(name)
    if isinstance(value, Mapping):
        return role is not None or any(_is_range_field(str(inner), item) for inner, item in value.items())
    return role in ("values", "scale") or (role is not None and _is_numeric(value))


def _parse_number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    return None


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(_parse_number(item) is not None for item in items)


def _translate_range_to_native_syntax(mapping: Mapping[Any, Any]) -> str | None:
    """Return the same values in our syntax, or None if the fields do not determine them."""
    if nested := [value for value in mapping.values() if isinstance(value, Mapping)]:
        mapping = {**mapping, **nested[0]}
    fields = {
        _classify_range_field_name(name): value for name, value in mapping.items() if not isinstance(value, Mapping)
    }
    # The distribution is in a field's name (`loguniform: [..]`, `log_scale: true`) or its value (`type: log`).
    words = " ".join(
        _normalize_name(value if isinstance(value, str) else name)
        for name, value in mapping.items()
        if _classify_range_field_name(name) in ("scale", "bounds") and value is not False
    )
    if "moment" in fields or "normal" in words:
        return None
    is_log = "log" in words or "geom" in words
    if "values" in fields and not re.search("uniform|randint", words):
        values = fields["values"]
        return _format_value(values if isinstance(values, list) else [values])
    bounds = fields.get("bounds", fields.get("values", [fields.get("low"), fields.get("high")]))
    if isinstance(bounds, str):
        bounds = bounds.split(":")
    if not isinstance(bounds, list) or len(bounds) < 2 or not _is_numeric(bounds):
        return None
    low, high, *extra = map(float, bounds)
    step, count = _parse_number(fields.get("step")), _parse_number(fields.get("count"))
    if extra:
        step, count = (None, extra[0]) if "space" in words else (extra[0], None)
    if is_log and (low <= 0 or "logspace" in words):  # The bounds are exponents.
        base = _parse_number(mapping.get("base")) or (math.e if "uniform" in words else 10)
        with np.errstate(all="ignore"):
            low, high = np.power(base, [low, high]).tolist()
    if not low < high < math.inf or (is_log and low <= 0):
        return None
    if count and 1 <= count <= MAX_LISTED_VALUES:
        points = np.geomspace(low, high, int(count)) if is_log else np.linspace(low, high, int(count))
        return _format_value((np.unique(points.round()) if re.search(r"int(eger)?\b", words) else points).tolist())
    if step and not is_log and 0 < (high - low) / step < MAX_LISTED_VALUES:
        return _format_value([low + index * step for index in range(math.floor((high - low) / step + 1e-9) + 1)])
    return f"{{low: {_format_value(low)}, high: {_format_value(high)}{', log: true' * is_log}}}"


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
