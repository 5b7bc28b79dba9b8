"""`--score-on`: once a study is complete, evaluates the trials of its ranking on another dataset."""

from dataclasses import replace

from mdfe.cli.formatting import format_count
from mdfe.errors import InputError
from mdfe.recipe import Recipe
from search.schedulers.base import Scheduler, SchedulerContext, Suggestion, suggest_full_trainings
from search.schedulers.comparison import group_ranked_trials_by_row, group_trials_of_finished_rows, has_failed_trial
from search.study.trial import Trial


class ReevaluationScheduler(Scheduler):
    def __init__(self, context: SchedulerContext, source: Scheduler) -> None:
        super().__init__(context)
        self._source = source
        self._has_suggested = False

    @property
    def is_complete(self) -> bool:
        return self._has_suggested and all(trial.has_ended for trial in self.trials)

    def start(self) -> list[Suggestion]:
        return []

    def suggest(self) -> list[Suggestion]:
        if self._has_suggested or not self._source.is_complete:
            return []
        self._has_suggested = True
        create_trial = self.context.create_trial
        self.trials = [
            replace(create_trial(trial.row, trial.recipe.seed, trial.state_keys[-1]), confirms=trial.confirms)
            for trial in self._select_source_trials()
        ]
        self._require_stored_models()
        return suggest_full_trainings(self.trials)

    def list_required_recipes(self) -> list[Recipe]:
        return [] if self.is_complete else [*super().list_required_recipes(), *self._source.list_required_recipes()]

    def _select_source_trials(self) -> list[Trial]:
        """Return the trials of the compared rows, or none if the source study has no recommendation."""
        trials, reference_name = self._source.trials, self.context.rows[0].name
        compared_names = group_trials_of_finished_rows(trials).keys()
        contending = group_ranked_trials_by_row(trials)
        is_reference_alone = self.context.space.design == "optimize" and len(contending) == 1
        if has_failed_trial(trials) or reference_name not in compared_names or is_reference_alone:
            return []
        compared_keys = {trial.key for name in compared_names for trial in contending[name]}
        return [trial for trial in trials if trial.key in compared_keys]

    def _require_stored_models(self) -> None:
        plan = self.context.plan
        missing_epochs = [
            epoch_count
            for trial in self.trials
            if trial.key not in plan.result_keys and (epoch_count := trial.target_epoch - plan.get_start_epoch(trial))
        ]
        if missing_epochs:
            raise InputError(
                f"--score-on: the models of {format_count(len(missing_epochs), 'trial')} are damaged or were "
                f"deleted; add --restore to train them again ({sum(missing_epochs):,} epochs)"
            )
