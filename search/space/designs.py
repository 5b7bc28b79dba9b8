"""The designs of a study, each of which lists rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mdfe.components.slots import is_option_key
from mdfe.errors import InputError, format_suggestion
from search.space.distributions import (
    MAX_TRIALS,
    Branch,
    Choices,
    Conditional,
    Dimension,
    MilestoneRanges,
    list_recipe_keys,
)
from search.space.rows import Changes, Row, create_row, format_choices, join_labels
from search.space.schema import Space

MAX_EPOCHS = 5_000_000


def expand_design(space: Space, demo: bool) -> list[Row]:
    """Return the distinct rows, the reference first. An open search starts with the reference alone."""
    seed_count = space.max_seeds or len(space.seeds)
    if (trial_count := _count_rows(space) * seed_count) > MAX_TRIALS:
        raise InputError(
            f"{space.path}: {trial_count:,} trials, past the limit of {MAX_TRIALS:,}; use `design: optimize`"
        )
    listed_rows = [
        replace(create_row(space, changes, demo, name), position=position)
        for position, (name, changes) in enumerate(_DESIGN_GENERATORS[space.design](space), 1)
    ]
    distinct_rows: dict[tuple[Any, ...], Row] = {}
    for row in listed_rows:
        distinct_rows.setdefault(row.training_identity, row)
    names = [row.name for row in listed_rows]
    if isinstance(space.reference, str):
        _require_existing_row_name(space, "reference", space.reference, names)
        reference = listed_rows[names.index(space.reference)]
    else:
        reference = create_row(space, space.reference, demo)
    duplicate = distinct_rows.pop(reference.training_identity, None)
    if duplicate and space.design == "leave_one_out":
        raise InputError(f"{space.path}: the row '{duplicate.name}' leaves nothing out of the reference")
    rows = _make_names_unique([duplicate or reference, *distinct_rows.values()])
    _reject_unused_varied_options(space, listed_rows)
    for name in space.published:
        _require_existing_row_name(space, "published", name, [*names, reference.name])
    if (epoch_count := sum(row.recipe.epochs for row in rows) * seed_count) > MAX_EPOCHS:
        raise InputError(f"{space.path}: {epoch_count:,} epochs in all, past the limit of {MAX_EPOCHS:,}")
    return rows


def _require_existing_row_name(space: Space, key: str, name: str, row_names: list[str]) -> None:
    if name not in row_names:
        raise InputError(f"{space.path}: {key}: no row is '{name}'; {format_suggestion(name, row_names)}")


def _reject_unused_varied_options(space: Space, rows: list[Row]) -> None:
    for key in filter(is_option_key, list_recipe_keys(space.vary)):
        if rows and not any(key in row.recipe.get_effective_values() for row in rows if key in row.changes):
            slot = key.partition(".")[0]
            raise InputError(f"{space.path}: vary.{key}: no row's {slot} has this option; choose one that does")


def _make_names_unique(rows: list[Row]) -> list[Row]:
    rows_by_name: dict[str, Row] = {}
    for row in rows:
        name = row.name if row.name not in rows_by_name else f"{row.name} ({len(rows_by_name)})"
        rows_by_name[name] = replace(row, name=name)
    return list(rows_by_name.values())


def iterate_dimension_changes(key: str, dimension: Dimension) -> Iterator[Changes]:
    """Yield the changes for each value of a discrete dimension, and for both bounds of a range."""
    if isinstance(dimension, Conditional):
        for branch in dimension.branches.values():
            yield from (branch.fixed | changes for changes in iterate_grid(branch.vary))
    elif isinstance(dimension, Choices):
        yield from ({key: value} for value in dimension.values.values())
    elif isinstance(dimension, MilestoneRanges):  # Any milestones are valid together.
        yield {}
    else:
        yield from ({key: dimension.low}, {key: dimension.high})


def iterate_grid(vary: Mapping[str, Dimension]) -> Iterator[Changes]:
    for combination in itertools.product(*itertools.starmap(iterate_dimension_changes, vary.items())):
        yield {key: value for changes in combination for key, value in changes.items()}


def _count_values(dimension: Dimension) -> int:
    if isinstance(dimension, Conditional):
        return sum(math.prod(map(_count_values, branch.vary.values())) for branch in dimension.branches.values())
    assert isinstance(dimension, Choices), "only an open search has ranges"
    return len(dimension.values)


def _count_rows(space: Space) -> int:
    if space.design == "optimize":
        return 1
    value_counts = list(map(_count_values, space.vary.values()))
    return math.prod(value_counts) if space.design == "grid" else len(space.rows) + sum(value_counts)


type _NamedChanges = Iterator[tuple[str | None, Changes]]  # Without a name, a row is named by its changes.


def _generate_grid(space: Space) -> _NamedChanges:
    for changes in iterate_grid(space.vary):
        yield (None if changes else _name_unchanged_grid_row(space.vary)), changes


def _name_unchanged_grid_row(vary: Mapping[str, Dimension]) -> str:
    """In a grid that varies something, a row has no changes only if each of its bundles is empty."""
    labels = {
        key: next(label for label, branch in dimension.branches.items() if not branch.recipe_keys)
        for key, dimension in vary.items()
        if isinstance(dimension, Conditional)
    }
    return join_labels(labels) if labels else "base"


def _generate_named_row_changes(space: Space) -> Iterator[tuple[str, Changes]]:
    """Yield the named rows, or one step for each value of each varied key."""
    yield from space.rows.items()
    for key, dimension in space.vary.items():
        is_conditional = isinstance(dimension, Conditional)
        branches = dimension.branches if isinstance(dimension, Conditional) else {"": Branch({}, {key: dimension})}
        for label, branch in branches.items():
            for changes in iterate_grid(branch.vary):
                labels = ({key: label} if is_conditional else {}) | format_choices(branch.vary, changes)
                yield join_labels(labels), branch.fixed | changes


def _get_reference_changes(space: Space) -> Changes:
    return space.reference if isinstance(space.reference, dict) else {}


def _generate_one_at_a_time(space: Space) -> _NamedChanges:
    yield from _generate_named_row_changes(space)
    if space.reference:
        yield "base", {}


def _generate_cumulative(space: Space) -> _NamedChanges:
    changes = _get_reference_changes(space)
    for name, step in _generate_named_row_changes(space):
        changes = changes | step
        yield name if space.rows else f"+ {name}", changes


def _generate_leave_one_out(space: Space) -> _NamedChanges:
    for name, step in _generate_named_row_changes(space):
        yield f"without {name}" if space.rows else name, _get_reference_changes(space) | step


_DESIGN_GENERATORS: dict[str, Callable[[Space], _NamedChanges]] = {
    "grid": _generate_grid,
    "one_at_a_time": _generate_one_at_a_time,
    "cumulative": _generate_cumulative,
    "leave_one_out": _generate_leave_one_out,
    "rows": _generate_named_row_changes,
    "optimize": lambda space: iter(()),
}
