"""Creates each study of a request with its scheduler, reading from the store what that scheduler starts from."""

from dataclasses import dataclass, replace
from functools import partial

from mdfe.datasets.split_data import SplitData
from mdfe.device.resources import map_in_threads
from mdfe.errors import prefix_errors
from search.execution.model_costs import estimate_checkpoint_bytes, get_model_cost
from search.schedulers.base import PriorResults, SchedulerContext
from search.schedulers.factory import create_scheduler
from search.schedulers.reevaluation import ReevaluationScheduler
from search.space.rows import Row
from search.space.schema import Space
from search.storage.result_store import READER_THREAD_COUNT, ResultStore
from search.storage.search_log import SearchLog
from search.study.study import Study
from search.study.trial import SplitKey, Trial
from search.study.trial_factory import TrialFactory


@dataclass(frozen=True)
class StudyFactory:
    store: ResultStore
    trial_factory: TrialFactory

    def create_study(self, space: Space, rows: list[Row], split: SplitKey, data: SplitData) -> Study:
        search_log, prior_results = None, PriorResults()
        if space.design == "optimize":
            search_log = SearchLog(self.store, space.name, data.train_key, data.scored_key)
            prior_results = self._read_prior_results(search_log)
        with prefix_errors(f"{space.path}: "):
            scheduler = create_scheduler(self._create_scheduler_context(space, rows, split, data), prior_results)
        return Study(space, split, data, self.trial_factory, scheduler, search_log=search_log)

    def create_cross_dataset_study(self, source: Study, split: SplitKey, data: SplitData) -> Study:
        """Return the study that evaluates the ranked trials of `source` on another dataset."""
        # These scores are examined once, so their intervals need no correction for sequential testing.
        confirm = source.space.confirm.model_copy(update={"max_seeds": None})
        name = f"{source.space.name} on {data.dataset.name}"
        space = replace(source.space, name=name, split="test", max_seeds=None, confirm=confirm)
        context = self._create_scheduler_context(space, [source.reference], split, data)
        return Study(space, split, data, self.trial_factory, ReevaluationScheduler(context, source.scheduler), source)

    def _create_scheduler_context(
        self, space: Space, rows: list[Row], split: SplitKey, data: SplitData
    ) -> SchedulerContext:
        def create_trial(row: Row, seed: int, final_state_key: str | None = None) -> Trial:
            data.require_enough_identities(row.recipe)
            return self.trial_factory.create_trial(space.name, split, data, row, seed, final_state_key)

        return SchedulerContext(
            space=space,
            rows=rows,
            create_trial=create_trial,
            get_cost=get_model_cost,
            plan=self.trial_factory.plan,
            estimate_checkpoint_bytes=partial(estimate_checkpoint_bytes, identity_count=data.identity_count),
            is_demo=data.dataset.layout == "demo",
        )

    def _read_prior_results(self, search_log: SearchLog) -> PriorResults:
        logged_keys = {entry.final_state_key for entry in search_log.entries if entry.finished}
        result_keys = sorted(self.trial_factory.plan.result_keys)
        keys_by_state = {key.state_key: key for key in result_keys if key.state_key not in logged_keys}
        results = map_in_threads(self.store.get_result, list(keys_by_state.values()), READER_THREAD_COUNT)
        recipes = {state_key: result.recipe for state_key, result in zip(keys_by_state, results, strict=True) if result}
        return PriorResults(search_log.entries, recipes)
