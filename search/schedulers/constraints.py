"""A space's `constraints`: upper limits on a recipe's parameters and FLOPs, checked before it is trained."""

from collections.abc import Sequence

from search.schedulers.base import ConstraintSummary, SchedulerContext
from search.space.rows import Row


def describe_violation(context: SchedulerContext, row: Row) -> str | None:
    """Return a description of the first constraint that `row` breaks, if any."""
    for name, limit in context.space.constraints.items():
        if (cost := getattr(context.get_cost(row.recipe), name)) > limit:
            unit = "FLOPs" if name == "flops" else name
            return f"the row '{row.name}' has {cost:,} {unit}, above the limit of {limit:,.0f} in constraints.{name}"
    return None


def select_allowed_rows(context: SchedulerContext, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not describe_violation(context, row)]


def summarize_violations(context: SchedulerContext, rows: Sequence[Row], *, is_sample: bool) -> ConstraintSummary:
    return ConstraintSummary(len(rows) - len(select_allowed_rows(context, rows)), len(rows), is_sample)
