"""A row, one configuration of a study: its recipe, its name, and its params in the space."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mdfe.components.slots import SLOTS, is_option_key
from mdfe.datasets.demo import apply_demo_overlay
from mdfe.errors import InputError, prefix_errors
from mdfe.recipe import RECIPE_DEFAULTS, Recipe
from reports.schema import REFERENCE_ROW_NAME, format_value
from search.space.distributions import (
    Branch,
    Choices,
    Conditional,
    Dimension,
    ValueDimension,
    contains_value,
    is_range,
    list_recipe_keys,
)
from search.space.parameters import Params, decode_parameters, list_parameters
from search.space.schema import Space

type Changes = dict[str, Any]  # Recipe values that differ from the space's base.


@dataclass(frozen=True)
class Row:
    name: str
    changes: Changes
    recipe: Recipe  # As trained, except for the seed.
    position: int = 0  # Among the rows that the space lists, from 1.
    branch_labels: dict[str, str] = field(default_factory=dict)  # By conditional key; absent if no branch fits.

    @property
    def training_identity(self) -> tuple[Any, ...]:
        """Equal for rows that are the same training."""
        return tuple(self.recipe.get_effective_values().items())


def create_row(space: Space, changes: Changes, demo: bool, name: str | None = None) -> Row:
    with prefix_errors(f"{space.path}: in the row '{name or join_labels(format_choices(space.vary, changes))}', "):
        values = _merge_base_settings_and_changes(space, changes, demo) | {"parts": space.parts}
        recipe = Recipe(**values)
        # A row has a value for every varied key, even for an option of a part that it does not use.
        if unused_options := [key for key in space.vary if is_option_key(key) and key not in recipe.to_dict()]:
            recipe = Recipe(**values | {key: _get_first_value(key, space.vary[key]) for key in unused_options})
    row = Row("", changes, recipe, branch_labels=_find_matching_branch_labels(space, changes, recipe, demo))
    return replace(row, name=_format_row_name(space, row) if name is None else name)


def _merge_base_settings_and_changes(space: Space, changes: Changes, demo: bool) -> dict[str, Any]:
    overrides = space.settings | changes | {"seed": space.seeds[0]}
    return apply_demo_overlay(space.base, overrides) if demo else space.base | overrides


def _get_first_value(key: str, dimension: Dimension) -> Any:
    if isinstance(dimension, Conditional):
        branch = next(iter(dimension.branches.values()))
        return branch.fixed[key] if key in branch.fixed else _get_first_value(key, branch.vary[key])
    return dimension.low if is_range(dimension) else next(iter(dimension.values.values()))  # type: ignore[union-attr]


def get_effective_and_disabled_values(recipe: Recipe) -> dict[str, Any]:
    """Return the values that have an effect, and those that have none only because they switch their own part off."""
    switches = {
        key: value
        for key in ("gamma", "auxiliary_weight", "placement", "milestones")
        if not (value := getattr(recipe, key))
    }
    return recipe.get_effective_values() | switches


def _find_matching_branch_labels(space: Space, changes: Changes, recipe: Recipe, demo: bool) -> dict[str, str]:
    """Return, for each conditional key, the label of the first branch that contains `recipe`."""
    conditionals = {key: dimension for key, dimension in space.vary.items() if isinstance(dimension, Conditional)}
    if not conditionals:
        return {}
    values = get_effective_and_disabled_values(recipe)

    def contains_recipe(conditional: Conditional, branch: Branch) -> bool:
        dimensions = {key: Choices({"": value}) for key, value in branch.fixed.items()} | branch.vary
        # A key that only other branches set must have the value that it has without them.
        unset_keys = [key for key in conditional.recipe_keys if key not in dimensions and key in changes]
        base = RECIPE_DEFAULTS | _merge_base_settings_and_changes(
            space, {key: changes[key] for key in changes.keys() - unset_keys}, demo
        )
        dimensions |= {key: Choices({"": base.get(key)}) for key in unset_keys}
        return all(contains_value(dimension, values[key]) for key, dimension in dimensions.items() if key in values)

    labels = {}
    for key, conditional in conditionals.items():
        matches = [label for label, branch in conditional.branches.items() if contains_recipe(conditional, branch)]
        if matches:
            labels[key] = matches[0]
    return labels


def find_branch(space: Space, row: Row, key: str) -> tuple[str, Branch] | None:
    """Return the branch of `key` that contains `row` or, failing that, the one for the row's value of `key`."""
    conditional = space.vary[key]
    assert isinstance(conditional, Conditional), f"vary.{key} has no conditional choices"
    if label := row.branch_labels.get(key):
        return label, conditional.branches[label]
    value = row.recipe.to_dict().get(key)
    branches = conditional.branches.items()
    return next(((label, branch) for label, branch in branches if branch.fixed.get(key, object()) == value), None)


def get_active_dimensions(space: Space, row: Row) -> dict[str, ValueDimension]:
    """Return the dimensions that apply to `row`, by recipe key: the unconditional ones and those of its branches."""
    dimensions: dict[str, ValueDimension] = {}
    for key, dimension in space.vary.items():
        if not isinstance(dimension, Conditional):
            dimensions[key] = dimension
        elif match := find_branch(space, row, key):
            dimensions |= match[1].vary
    return dimensions


def list_keys_fixed_by_branches(space: Space, row: Row) -> list[str]:
    """Return the recipe keys whose values follow from the labels of the row's branches."""
    return [
        recipe_key
        for key, label in row.branch_labels.items()
        if isinstance(conditional := space.vary[key], Conditional)
        for recipe_key in conditional.recipe_keys
        if recipe_key not in conditional.branches[label].vary
    ]


def _format_row_name(space: Space, row: Row) -> str:
    """Name the row by its changes that have an effect, in their order, with a branch's label for its fixed values."""
    if not row.changes:
        return REFERENCE_ROW_NAME
    values, implied_keys = get_effective_and_disabled_values(row.recipe), list_keys_fixed_by_branches(space, row)
    changes = {key: value for key, value in row.changes.items() if key not in implied_keys}
    labels = {
        key: label
        for key, label in row.branch_labels.items()
        if space.design in ("grid", "optimize") or row.changes.keys() & list_recipe_keys({key: space.vary[key]})
    }
    effective_changes = {key: value for key, value in changes.items() if key in values}
    shown_changes = effective_changes if effective_changes or labels else changes
    return join_labels(labels | format_choices(get_active_dimensions(space, row), shown_changes))


def format_choices(dimensions: Mapping[str, Dimension], values: Mapping[str, Any]) -> dict[str, str]:
    return {key: format_choice(dimensions.get(key), value) for key, value in values.items()}


def join_labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={label}" for key, label in labels.items()) or REFERENCE_ROW_NAME


def format_choice(dimension: Dimension | None, value: Any) -> str:
    """Return the label that `dimension` gives `value`, else the value as text."""
    return (isinstance(dimension, Choices) and dimension.find_label(value)) or format_value(value)


def encode_row_as_params(space: Space, row: Row) -> Params:
    """Return the row's active params. For a row outside the space, a param is out of its range, or None."""
    values, params = row.recipe.to_dict(), dict[str, Any]()
    for parameter in list_parameters(space.vary):
        if parameter.condition is None and isinstance(space.vary[parameter.key], Conditional):
            match = find_branch(space, row, parameter.key)
            params[parameter.name] = match and match[0]
        elif parameter.is_active(params):
            params[parameter.name] = parameter.encode_value(values.get(parameter.key))
    return params


def contains_row(space: Space, row: Row) -> bool:
    """Whether the varied keys of `row` have values that the space allows."""
    values, dimensions = row.recipe.to_dict(), get_active_dimensions(space, row)
    conditional_keys = {key for key, dimension in space.vary.items() if isinstance(dimension, Conditional)}
    has_branches = conditional_keys <= row.branch_labels.keys()
    return has_branches and all(contains_value(dimension, values.get(key)) for key, dimension in dimensions.items())


def find_row(space: Space, recipe_values: Mapping[str, Any], demo: bool) -> Row | None:
    """Return the space's row whose varied keys have `recipe_values`, or None if they are outside the space."""
    try:
        row = create_row(space, {key: recipe_values[key] for key in space.varied_keys if key in recipe_values}, demo)
    except InputError:
        return None
    if not contains_row(space, row):
        return None
    # Without the keys of inactive branches, whose values may come from the demo's overlay.
    return (
        create_row(space, decode_parameters(space.vary, encode_row_as_params(space, row)), demo)
        if row.branch_labels
        else row
    )


def build_exported_recipe(space: Space, row: Row) -> dict[str, Any]:
    """Return the row's complete recipe, without the demo's overlay."""
    explicit_values = _merge_base_settings_and_changes(space, row.changes, demo=False)
    values = RECIPE_DEFAULTS | {key: value for key, value in explicit_values.items() if "." not in key}
    values |= {key: value for key, value in row.recipe.get_effective_values().items() if "." in key}
    # The file is also needed where it only defines a part that is switched off, since that name must resolve.
    names_own_part = space.parts and any(values[slot] in space.parts.parse_module().definitions for slot in SLOTS)
    return values | ({"parts": space.parts.path} if space.parts and names_own_part else {})
