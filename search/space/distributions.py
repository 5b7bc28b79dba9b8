"""The dimensions of a search space, and their syntax under `vary`.

Ranges are Optuna's distributions. Optuna is imported only when a space has a range, which keeps grids quick to plan.
"""

import difflib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

from mdfe.components.plugins import PartsFile
from mdfe.components.slots import SLOTS, get_option_types, is_option_key
from mdfe.errors import InputError, prefix_errors
from mdfe.io.recipe_file import normalize_keys, parse_recipe_value
from mdfe.recipe import RECIPE_FIELDS
from reports.schema import format_value
from search.space.foreign_ranges import RANGE_KEYS, reject_foreign_range

if TYPE_CHECKING:
    from optuna.distributions import FloatDistribution, IntDistribution

MAX_TRIALS = 20_000
SEED_KEY_MESSAGE = "seed: use `seeds` at the top of the file"
_LIST_KEYS = ("placement", "milestones")
_MISSPELLING_SIMILARITY = 0.8  # difflib's ratio above which a bundle's name counts as a mistyped recipe key.


@dataclass(frozen=True)
class Choices:
    values: dict[str, Any]  # By label.

    def find_label(self, value: Any) -> str | None:
        return next((label for label, choice in self.values.items() if choice == value), None)

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values.values())


type Range = FloatDistribution | IntDistribution


@dataclass(frozen=True)
class MilestoneRanges:
    """One range per learning-rate milestone."""

    ranges: tuple[Range, ...]


type ValueDimension = Choices | Range | MilestoneRanges


@dataclass(frozen=True)
class Branch:
    """The recipe keys that one choice of a `Conditional` sets. Under a recipe key, `fixed` includes that key."""

    fixed: dict[str, Any]
    vary: dict[str, ValueDimension]

    @property
    def recipe_keys(self) -> list[str]:
        return [*self.fixed, *self.vary]


@dataclass(frozen=True)
class Conditional:
    """A categorical dimension whose choices set other recipe keys. If its name is no recipe key, they are bundles."""

    branches: dict[str, Branch]  # By label.

    @property
    def recipe_keys(self) -> list[str]:
        return list(dict.fromkeys(key for branch in self.branches.values() for key in branch.recipe_keys))


type Dimension = ValueDimension | Conditional


def is_range(dimension: Dimension) -> TypeIs[Range]:
    return not isinstance(dimension, Choices | MilestoneRanges | Conditional)


def contains_value(dimension: ValueDimension, value: Any) -> bool:
    if isinstance(dimension, Choices):
        return dimension.find_label(value) is not None
    if isinstance(dimension, MilestoneRanges):
        return len(value) == len(dimension.ranges) and all(map(contains_value, dimension.ranges, value, strict=True))
    if type(value) not in (int, float) or not dimension.low <= value <= dimension.high:
        return False
    return not dimension.step or abs(math.remainder((value - dimension.low) / dimension.step, 1)) < 1e-8


def list_recipe_keys(vary: Mapping[str, Dimension]) -> list[str]:
    """Return the recipe keys that `vary` sets, directly or through a conditional choice."""
    return [
        recipe_key
        for key, dimension in vary.items()
        for recipe_key in (dimension.recipe_keys if isinstance(dimension, Conditional) else [key])
    ]


@dataclass(frozen=True)
class DimensionParser:
    base_directory: Path
    parts: PartsFile | None
    allows_ranges: bool  # If false, a range needs a `step`, and becomes the list of its values.

    def parse_vary(self, document: Mapping[Any, Any]) -> dict[str, Dimension]:
        bundle_names = [_normalize_bundle_name(name) for name, entry in document.items() if _is_conditional(entry)]
        vary: dict[str, Dimension] = {}
        for key, entry in normalize_keys(document, dict.fromkeys([*RECIPE_FIELDS, *bundle_names])).items():
            is_conditional = _is_conditional(entry) and key != "seed"
            vary[key] = (
                self._parse_conditional(key, entry) if is_conditional else self._parse_value_dimension(key, entry)
            )
        recipe_keys = list_recipe_keys(vary)
        if repeated := [key for key in recipe_keys if recipe_keys.count(key) > 1]:
            first, second, *_ = (name for name in vary if repeated[0] in list_recipe_keys({name: vary[name]}))
            raise InputError(f"{second}: `{repeated[0]}` is also set by vary.{first}; set it in only one of them")
        return vary

    def parse_value(self, key: str, value: Any) -> Any:
        return parse_recipe_value(key, value, self.base_directory, self.parts)

    def _parse_conditional(self, key: str, entry: Mapping[Any, Any]) -> Conditional:
        is_recipe_key = key in RECIPE_FIELDS or is_option_key(key)
        branches: dict[str, Branch] = {}
        for name, document in entry.items():
            label = format_value(name)
            with prefix_errors(f"{key}.{label}."):
                branch = self._parse_branch(document or {})
            if is_recipe_key and key not in branch.recipe_keys:
                value = self.parse_value(key, name)
                label, branch = format_value(value), Branch({key: value} | branch.fixed, branch.vary)
            if label in branches:
                raise InputError(f"{key}.{name}: duplicate choice; keep one")
            branches[label] = branch
        conditional = Conditional(branches)
        if not is_recipe_key and (intended_key := self._guess_misspelled_recipe_key(key, conditional)):
            raise InputError(
                f"{key}: unknown key; did you mean '{intended_key}'? "
                f"If these are bundles, rename `{key}` and its choices, or set `{intended_key}` in each"
            )
        return conditional

    def _guess_misspelled_recipe_key(self, name: str, bundles: Conditional) -> str | None:
        """`optimiser: {sgd: ..., adam: ...}` read as bundles would train Adam under both labels."""
        candidates = [key for key in RECIPE_FIELDS if key not in bundles.recipe_keys]
        categorical_keys = [key for key in candidates if key in SLOTS or "choices" in RECIPE_FIELDS[key].metadata]
        guesses = difflib.get_close_matches(name, candidates, cutoff=_MISSPELLING_SIMILARITY)
        guesses += [
            key
            for key in categorical_keys
            if all(self._is_valid_recipe_value(key, label) for label in bundles.branches)
        ]
        return guesses[0] if guesses else None

    def _is_valid_recipe_value(self, key: str, value: Any) -> bool:
        try:
            self.parse_value(key, value)
        except InputError:
            return False
        return True

    def _parse_branch(self, document: Mapping[Any, Any]) -> Branch:
        branch = Branch({}, {})
        for key, entry in normalize_keys(document, RECIPE_FIELDS).items():
            if _is_conditional(entry):
                raise InputError(f"{key}: conditional choices nest one level deep; write each combination as a bundle")
            dimension = self._parse_value_dimension(key, [[]] if key in _LIST_KEYS and entry == [] else entry)
            if isinstance(dimension, Choices) and len(dimension.values) == 1:
                (branch.fixed[key],) = dimension.values.values()
            else:
                branch.vary[key] = dimension
        return branch

    def _parse_value_dimension(self, key: str, entry: Any) -> ValueDimension:
        if key == "seed":
            raise InputError(SEED_KEY_MESSAGE)
        items = entry if isinstance(entry, list) else [entry]
        for item in items:
            reject_foreign_range(key, item)
        if _is_range_syntax(entry):
            if not self._get_value_types(key) <= {int, float}:
                hint = "; give one per milestone" if key == "milestones" else ""
                raise InputError(f"{key}: only a number can have a range{hint}")
            distribution = self._parse_range(key, entry)
            return distribution if self.allows_ranges else _create_choices(key, _list_range_values(key, distribution))
        if key == "milestones" and items and all(map(_is_range_syntax, items)):
            return self._parse_milestone_ranges(items)
        if isinstance(entry, Mapping):
            return _create_choices(key, [self.parse_value(key, value) for value in entry.values()], [*map(str, entry)])
        if key in _LIST_KEYS and len(items) > 1 and not any(isinstance(item, list) for item in items):
            joined, separate = ", ".join(map(str, items)), ", ".join(f"[{item}]" for item in items)
            raise InputError(f"{key}: one choice or several? Write [[{joined}]] for one, or [{separate}] for several")
        return _create_choices(key, [self.parse_value(key, item) for item in items])

    def _get_value_types(self, key: str) -> set[Any]:
        if is_option_key(key):
            return get_option_types(key, self.parts)
        return {int if key == "image_size" else RECIPE_FIELDS[key].type}

    def _parse_milestone_ranges(self, items: list[Any]) -> Choices | MilestoneRanges:
        with prefix_errors("milestones: as for "):
            ranges = tuple(self._parse_range("epochs", item) for item in items)
        if self.allows_ranges:
            return MilestoneRanges(ranges)
        axes = [_list_range_values("milestones", distribution) for distribution in ranges]
        _reject_too_many_values("milestones", math.prod(map(len, axes)))
        schedules = [epochs for epochs in itertools.product(*axes) if list(epochs) == sorted(set(epochs))]
        return _create_choices("milestones", [self.parse_value("milestones", epochs) for epochs in schedules])

    def _parse_range(self, key: str, document: Mapping[Any, Any]) -> Range:
        from optuna.distributions import FloatDistribution, IntDistribution

        with prefix_errors(f"{key}."):
            fields = normalize_keys(document, RANGE_KEYS)
        if "low" not in fields or "high" not in fields:
            raise InputError(f"{key}: a range needs `low` and `high`")
        low, high, log = self.parse_value(key, fields["low"]), self.parse_value(key, fields["high"]), fields.get("log")
        if isinstance(low, tuple) or isinstance(high, tuple):
            raise InputError(f"{key}: only a number can have a range")
        if not isinstance(log, bool | None):
            raise InputError(f"{key}.log: write true or false, not {log!r}")
        if low >= high:
            raise InputError(f"{key}: low ({low}) must be less than high ({high})")
        if log and low <= 0:
            raise InputError(f"{key}: a log range must start above 0, but low is {low}")
        is_integer = isinstance(low, int) and isinstance(high, int)
        step = _parse_step(key, fields["step"], low, high, is_integer) if "step" in fields else None
        if step and log:
            raise InputError(f"{key}: a range cannot have both `log` and `step`; list the values instead")
        if not step and not self.allows_ranges:
            raise InputError(f"{key}: `low` and `high` make a range, which needs `design: optimize` or a `step`")
        if is_integer:
            return IntDistribution(low, high, log=bool(log), step=int(step or 1))
        return FloatDistribution(low, high, log=bool(log), step=step)


def _normalize_bundle_name(name: Any) -> str:
    return str(name).strip().replace("-", "_").lower()


def _is_conditional(entry: Any) -> bool:
    """Whether `entry` maps choices to recipe keys. Another tool's nested range has no recipe key."""
    if not isinstance(entry, Mapping) or not all(isinstance(value, Mapping | None) for value in entry.values()):
        return False
    names = [_normalize_bundle_name(name) for value in entry.values() for name in value or ()]
    has_recipe_key = any(name in RECIPE_FIELDS or is_option_key(name) for name in names)
    return has_recipe_key or (len(entry) > 1 and not any(map(_is_range_syntax, entry.values())))


def _is_range_syntax(entry: Any) -> bool:
    """`low`, `medium` and `high` are labels of choices; `low` and `high` alone are a range."""
    names = {str(name).lower() for name in entry} if isinstance(entry, Mapping) else set()
    return "log" in names or (bool(names - {"step"}) and names <= set(RANGE_KEYS))


def _parse_step(key: str, value: Any, low: float, high: float, is_integer: bool) -> float:
    if type(value) not in (int, float) or not 0 < value <= high - low + 1e-12 or (is_integer and value % 1):
        kind = "a whole number" if is_integer else "a number"
        raise InputError(f"{key}.step: {value!r} is impossible; it must be {kind} above 0 and at most high - low")
    step_count = (Decimal(str(high)) - Decimal(str(low))) / Decimal(str(value))
    if step_count != int(step_count):
        reachable = Decimal(str(low)) + int(step_count) * Decimal(str(value))
        raise InputError(f"{key}: steps of {value} from {low} miss high ({high}); write high: {reachable}")
    return value


def get_step_value(distribution: Range, step_index: int) -> Any:
    """Return low + step_index × step in decimal arithmetic, so that it equals the number that a user would type."""
    return type(distribution.low)(Decimal(str(distribution.low)) + step_index * Decimal(str(distribution.step)))


def _list_range_values(key: str, distribution: Range) -> list[Any]:
    value_count = round((distribution.high - distribution.low) / (distribution.step or 1)) + 1
    _reject_too_many_values(key, value_count)
    return [get_step_value(distribution, index) for index in range(value_count)]


def _reject_too_many_values(key: str, value_count: int) -> None:
    if value_count > MAX_TRIALS:
        raise InputError(f"{key}: {value_count:,} values, past the limit of {MAX_TRIALS:,}; use `design: optimize`")


def _create_choices(key: str, values: list[Any], labels: list[str] | None = None) -> Choices:
    """Return `values` as labelled choices. Of duplicate values, only the first is kept."""
    if not values:
        raise InputError(f"{key}: there is no value to try")
    first_labels: dict[Any, str] = {}
    for label, value in zip(labels or map(format_value, values), values, strict=True):
        first_labels.setdefault(value, label)
    return Choices({label: value for value, label in first_labels.items()})
