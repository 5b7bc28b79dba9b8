"""A space's dimensions as a flat list of uniquely named parameters, which is the form that Optuna and reports use.

A *params* dictionary maps parameter names to numbers, or to labels for choices.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mdfe.errors import InputError
from mdfe.io.recipe_file import normalize_keys
from reports.schema import format_conditional_key_name, format_value
from search.space.distributions import (
    Choices,
    Conditional,
    Dimension,
    DimensionParser,
    MilestoneRanges,
    Range,
    ValueDimension,
    contains_value,
    get_step_value,
    is_range,
    list_recipe_keys,
)

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

type Params = dict[str, Any]


@dataclass(frozen=True)
class Parameter:
    key: str  # The recipe key, or the name of a set of bundles.
    dimension: Choices | Range  # For the parent of conditional parameters, each choice's value is its label.
    condition: tuple[str, str] | None = None  # The parent's name, and the label under which this one is active.
    milestone_index: int | None = None

    @property
    def unqualified_name(self) -> str:
        return self.key if self.milestone_index is None else f"{self.key} {self.milestone_index + 1}"

    @functools.cached_property
    def name(self) -> str:
        """Such as "r", "milestones 2" or "lr (optimizer=sgd)"."""
        return (
            format_conditional_key_name(self.unqualified_name, *self.condition)
            if self.condition
            else self.unqualified_name
        )

    @property
    def distribution(self) -> BaseDistribution:
        from optuna.distributions import CategoricalDistribution

        return self.dimension if is_range(self.dimension) else CategoricalDistribution(list(self.dimension.values))

    def is_active(self, params: Mapping[str, Any]) -> bool:
        return self.condition is None or params.get(self.condition[0]) == self.condition[1]

    def encode_value(self, value: Any) -> Any:
        """Return the param for the recipe's `value` of `key`: None if it has none, and not clipped to the range."""
        if isinstance(self.dimension, Choices):
            return self.dimension.find_label(value)
        if self.milestone_index is not None:
            return value[self.milestone_index] if self.milestone_index < len(value) else None
        return value if type(value) in (int, float) else None

    def decode_value(self, param: Any) -> Any:
        if isinstance(self.dimension, Choices):
            return self.dimension.values[param]
        if step := self.dimension.step:
            return get_step_value(self.dimension, round((param - self.dimension.low) / step))
        return param


def list_parameters(vary: Mapping[str, Dimension]) -> list[Parameter]:
    """A parent precedes its conditional parameters."""
    parameters: list[Parameter] = []
    for key, dimension in vary.items():
        if not isinstance(dimension, Conditional):
            parameters += _create_parameters(key, dimension, None)
            continue
        parameters.append(Parameter(key, Choices({label: label for label in dimension.branches})))
        for label, branch in dimension.branches.items():
            for child_key, child_dimension in branch.vary.items():
                parameters += _create_parameters(child_key, child_dimension, (key, label))
    return parameters


def _create_parameters(key: str, dimension: ValueDimension, condition: tuple[str, str] | None) -> Iterator[Parameter]:
    if isinstance(dimension, MilestoneRanges):
        for index, distribution in enumerate(dimension.ranges):
            yield Parameter(key, distribution, condition, index)
    else:
        yield Parameter(key, dimension, condition)


def decode_parameters(vary: Mapping[str, Dimension], params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes to the base recipe. Entries of `params` for inactive parameters are ignored."""
    changes: dict[str, Any] = {}
    for parameter in list_parameters(vary):
        if not parameter.is_active(params):
            continue
        key, value = parameter.key, parameter.decode_value(params[parameter.name])
        if parameter.condition is None and isinstance(parent := vary[key], Conditional):
            changes |= parent.branches[value].fixed
        elif parameter.milestone_index is not None:
            changes[key] = tuple(sorted({*changes.get(key, ()), value}))
        else:
            changes[key] = value
    return changes


def parse_enqueued_params(
    document: Mapping[Any, Any], vary: Mapping[str, Dimension], parser: DimensionParser
) -> Params:
    """Return the params of one entry of `enqueue`, which gives some of the varied keys."""
    unused = normalize_keys(document, dict.fromkeys([*vary, *list_recipe_keys(vary)]))
    entries, params = dict(unused), dict[str, Any]()
    for parameter in list_parameters(vary):
        key, dimension = parameter.key, parameter.dimension
        if key not in entries or not parameter.is_active(params):
            continue
        unused.pop(key, None)
        if isinstance(dimension, Choices):
            labels = {label.lower(): label for label in dimension.values}
            param = labels.get(format_value(entries[key]).lower())
            if param is None and not isinstance(vary.get(key), Conditional):
                param = dimension.find_label(parser.parse_value(key, entries[key]))
            allowed = f"its choices are {', '.join(dimension.values)}"
        else:
            param = parameter.encode_value(parser.parse_value(key, entries[key]))
            param = param if contains_value(dimension, param) else None
            step = f" in steps of {dimension.step}" if dimension.step else ""
            allowed = f"{parameter.name} ranges from {dimension.low} to {dimension.high}{step}"
        if param is None:
            raise InputError(f"{key}: {entries[key]!r} is outside the space; {allowed}")
        params[parameter.name] = param
    if unused:
        raise InputError(f"{next(iter(unused))}: this key is not varied under the choices that this entry gives")
    return params
