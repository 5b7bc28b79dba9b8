"""The scheduler that trains every row on every seed."""

from search.schedulers.base import Scheduler, SchedulerContext, Suggestion, suggest_full_trainings


class FixedScheduler(Scheduler):
    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self.trials = [context.create_trial(row, seed) for seed in context.space.seeds for row in context.rows]

    @property
    def is_complete(self) -> bool:
        return all(trial.has_ended for trial in self.trials)

    def start(self) -> list[Suggestion]:
        return suggest_full_trainings(self.trials)

    def suggest(self) -> list[Suggestion]:
        return []
