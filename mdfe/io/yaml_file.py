"""YAML 1.2 parsing with limits on size and depth, and rejection of numbers that YAML would misread."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.nodes import ScalarNode

from mdfe.errors import InputError, prefix_errors

# Below the limits of int-to-float and int-to-str conversion, also in hexadecimal.
MAX_DIGITS = 250
_OVERSIZED_NUMBER = re.compile(rf"[\d_]{{{MAX_DIGITS + 1},}}|0x[\da-fA-F_]{{{MAX_DIGITS + 1},}}")
# Counts that can reach 1,000. For other keys, `1.000` can only mean 1.
_LARGE_COUNT_KEYS = ("epochs", "steps_per_epoch", "trials")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\.000")
_COMMA_NUMBER = re.compile(r"-?(0|[1-9]\d*),\d+([eE][+-]?\d+)?")
# Matches text that is certainly one number, such as `0,005`, `1,000` or `3,5E-04`.
_SINGLE_COMMA_NUMBER = re.compile(r".*,0\d.*|-?[1-9],\d+[eE].*")


def reject_ambiguous_numbers(stream: Iterable[Any]) -> None:
    """Raise `InputError` for a decimal comma, thousands separator or oversized number in the parser's events."""
    key, list_items, is_in_flow_list = "", [], False
    for event in stream:
        if isinstance(event, events.ScalarEvent):
            _reject_oversized_or_dotted_number(event, key)
            if is_in_flow_list:
                list_items.append(event)
            elif event.value[:1].isalpha():
                key = event.value
            continue
        _reject_decimal_commas(list_items, key)
        list_items, is_in_flow_list = [], isinstance(event, events.SequenceStartEvent) and bool(event.flow_style)


def _reject_oversized_or_dotted_number(scalar: Any, key: str) -> None:
    if number := _OVERSIZED_NUMBER.search(scalar.value):
        raise InputError(
            f"{_format_location(scalar, key)}a number has {len(number[0]):,} digits; the limit is {MAX_DIGITS}"
        )
    if key.lower().replace("-", "_") in _LARGE_COUNT_KEYS and _DOTTED_THOUSANDS.fullmatch(scalar.value):
        digit = scalar.value[0]
        raise InputError(f"{_format_location(scalar, key)}{scalar.value} is ambiguous; write {digit}000 or {digit}")


def _reject_decimal_commas(items: Sequence[Any], key: str) -> None:
    """`[4,8]` is two values. It is ambiguous if other commas have a space, or values repeat as in `[0,1,0,2]`."""
    pairs = list(itertools.pairwise(items))
    joined_pairs = [(left, right) for left, right in pairs if right.start_mark.index == left.end_mark.index + 1]
    has_spaced_commas = len(joined_pairs) < len(pairs)
    has_repeats = len(items) > 2 and len({item.value for item in items}) < len(items)
    for left, right in joined_pairs:
        text = f"{left.value},{right.value}"
        if left.style or right.style or not _COMMA_NUMBER.fullmatch(text):
            continue
        if has_spaced_commas or has_repeats or _SINGLE_COMMA_NUMBER.fullmatch(text):
            raise InputError(
                f"{_format_location(left, key)}{text} is ambiguous in a list; write one number with a "
                "decimal point and no thousands separator, or two with a space after the comma"
            )


def _format_location(scalar: Any, key: str) -> str:
    return f"line {scalar.start_mark.line + 1}: " + f"{key[:40]}: " * bool(key)


MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000
_STRING_VALUED_KEYS = ("name", "reference", "caption", "label")


class _StringPreservingConstructor(SafeConstructor):
    """Keeps keys, and the values of `_STRING_VALUED_KEYS`, as strings: `010` is not `10`, and `1.10` is not `1.1`."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        node.value = [
            (_to_string_node(key), _to_string_node(value) if str(key.value).lower() in _STRING_VALUED_KEYS else value)
            for key, value in node.value
        ]
        return super().construct_mapping(node, deep)


def _to_string_node(node: Any) -> Any:
    if not isinstance(node, ScalarNode) or str(node.tag).endswith((":merge", ":null")):
        return node
    return ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark, node.end_mark)


def read_yaml(path: Path, source: bytes | None = None) -> dict[Any, Any]:
    """Return the top-level mapping of the file at `path`. With `source`, `path` only labels errors."""
    with prefix_errors(f"{path}: "):
        if source is None:
            try:
                with path.open("rb") as file:
                    source = file.read(MAX_BYTES + 1)
            except OSError as error:
                raise InputError(error.strerror) from None
        if len(source) > MAX_BYTES:
            raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes")
        document = parse_yaml(source)
        if not isinstance(document, dict):
            raise InputError("expected lines of `key: value`")
        return document


def parse_yaml(source: str | bytes) -> Any:
    try:
        _check_size_limits(YAML(typ="safe", pure=True).parse(source))
        reject_ambiguous_numbers(YAML(typ="safe", pure=True).parse(source))
        loader = YAML(typ="safe", pure=True)
        loader.Constructor = _StringPreservingConstructor
        return loader.load(source)
    except DuplicateKeyError as error:
        key = str(error.problem).split('"')[1]
        raise InputError(f"line {error.problem_mark.line + 1}: duplicate key '{key}'; keep one") from None
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else " ".join(str(error).split())
        if "\xa0".encode() in (source.encode(errors="replace") if isinstance(source, str) else source):
            problem += "; the text has no-break spaces (U+00A0), which YAML does not treat as spaces"
        raise InputError(f"not valid YAML in UTF-8: {problem}") from None


def _check_size_limits(stream: Iterable[Any]) -> None:
    """Count values as if aliases were expanded, without expanding them."""
    value_count = 0
    anchor_sizes: dict[str, int] = {}
    open_collections: list[tuple[str, int]] = []
    for event in stream:
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise InputError(f"the alias *{event.anchor} contains itself")
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            value_count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = value_count - start
        else:
            value_count += 1
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if value_count > MAX_VALUES:
            raise InputError(f"expands to more than the limit of {MAX_VALUES:,} values")
