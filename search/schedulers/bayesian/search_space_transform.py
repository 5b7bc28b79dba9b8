"""The mapping between a space's params and the unit cube in which the surrogate works."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from search.space.distributions import Choices, Range
from search.space.parameters import Parameter, Params

SIGNIFICANT_DIGITS = 3
AXIS_VALUE_COUNT = 9  # At which a range is evaluated for plots and for schedule variants.
INACTIVE_COORDINATE = 0.5
# The two values of a one-hot coordinate. With 0 and 1, another choice would be further away than the opposite end of a
# range: the prior mean would rule it out, and local sampling would never reach it.
UNSELECTED_COORDINATE, SELECTED_COORDINATE = 0.3, 0.7

type Choice = tuple[str, str]  # A parameter's name and one of its labels.


class SearchSpaceTransform:
    """A range is one coordinate, and so are numeric choices, by their rank. Other choices are one-hot."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.dimension_count = 0
        self._labels: dict[str, list[str]] = {}  # Of choices, in ascending order if those are numeric.
        self._slices: dict[str, slice] = {}
        for parameter in parameters:
            dimension, width = parameter.dimension, 1
            if isinstance(dimension, Choices) and dimension.is_numeric:
                self._labels[parameter.name] = sorted(dimension.values, key=dimension.values.__getitem__)
            elif isinstance(dimension, Choices):
                self._labels[parameter.name], width = list(dimension.values), len(dimension.values)
            self._slices[parameter.name] = slice(self.dimension_count, self.dimension_count + width)
            self.dimension_count += width
        self.choices: list[Choice] = [(name, label) for name, labels in self._labels.items() for label in labels]

    def encode_params(self, params: Mapping[str, Any]) -> tuple[float, ...]:
        """Return the point of `params`. Numbers are clipped; missing and inactive parameters are at the centre."""
        point = [INACTIVE_COORDINATE] * self.dimension_count
        for name, param in self._select_active(params).items():
            point[self._slices[name]] = self._encode_param(name, param)
        return tuple(point)

    def decode_point(self, point: Sequence[float], *, include_inactive: bool = False) -> Params:
        params = {name: self._decode_param(name, point[span]) for name, span in self._slices.items()}
        return params if include_inactive else self._select_active(params)

    def force_choice(self, points: np.ndarray, choice: Choice) -> np.ndarray:
        """Return a copy of `points` that select `choice`, and the choice on which that depends."""
        (name, label), forced_points = choice, points.copy()
        forced_points[:, self._slices[name]] = self._encode_param(name, label)
        condition = self.parameters[name].condition
        return self.force_choice(forced_points, condition) if condition else forced_points

    def list_axis_params(self, name: str) -> list[Any]:
        """Return all labels of a choice parameter, or evenly spaced values of a range."""
        fractions = np.linspace(0, 1, AXIS_VALUE_COUNT).tolist()
        return self._labels.get(name) or sorted({self._decode_param(name, [fraction]) for fraction in fractions})

    def _select_active(self, params: Mapping[str, Any]) -> Params:
        return {
            name: params[name]
            for name, parameter in self.parameters.items()
            if name in params and parameter.is_active(params)
        }

    def _encode_param(self, name: str, param: Any) -> list[float]:
        dimension = self.parameters[name].dimension
        if not isinstance(dimension, Choices):
            scale = math.log if dimension.log else float
            low, high, clipped = dimension.low, dimension.high, min(max(param, dimension.low), dimension.high)
            return [(scale(clipped) - scale(low)) / (scale(high) - scale(low))]
        labels = self._labels[name]
        if dimension.is_numeric:
            return [(labels.index(param) + 0.5) / len(labels)]
        return [SELECTED_COORDINATE if label == param else UNSELECTED_COORDINATE for label in labels]

    def _decode_param(self, name: str, coordinates: Sequence[float]) -> Any:
        dimension = self.parameters[name].dimension
        if not isinstance(dimension, Choices):
            return _decode_number(dimension, coordinates[0])
        labels = self._labels[name]
        if dimension.is_numeric:
            return labels[min(int(coordinates[0] * len(labels)), len(labels) - 1)]
        return labels[max(range(len(labels)), key=coordinates.__getitem__)]


def _decode_number(distribution: Range, fraction: float) -> float:
    """Return a value on the step grid, or else one rounded for printing, with more digits in a narrow range."""
    low, high, step = distribution.low, distribution.high, distribution.step
    value = low * (high / low) ** fraction if distribution.log else low + fraction * (high - low)
    if step:
        return min(round(low + round((value - low) / step) * step, 12), high)
    digit_count = SIGNIFICANT_DIGITS + max(0, len(str(int(high / (high - low)))) - 1)
    return min(max(float(f"{value:.{digit_count}g}"), low), high)
