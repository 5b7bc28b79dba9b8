"""Selects the scheduler for a space."""

from dataclasses import replace

from mdfe.errors import InputError
from search.schedulers.adaptive_seeds import AdaptiveSeedScheduler
from search.schedulers.base import PriorResults, Scheduler, SchedulerContext
from search.schedulers.constraints import describe_violation, select_allowed_rows, summarize_violations
from search.schedulers.fixed import FixedScheduler


def create_scheduler(context: SchedulerContext, prior_results: PriorResults) -> Scheduler:
    if violation := describe_violation(context, context.rows[0]):
        raise InputError(
            f"reference: {violation}. The reference is always trained, so set one that is within the limit"
        )
    if context.space.design == "optimize":
        from search.schedulers.bayesian.scheduler import BayesianScheduler  # SciPy and Optuna are slow to import.

        return BayesianScheduler(context, prior_results)
    scheduler_class = AdaptiveSeedScheduler if context.space.max_seeds else FixedScheduler
    scheduler = scheduler_class(replace(context, rows=select_allowed_rows(context, context.rows)))
    if context.space.constraints:
        scheduler.constraint_summary = summarize_violations(context, context.rows, is_sample=False)
    return scheduler
