"""Our search policy and the stock methods, each replayed on a recorded task within a budget.

All follow the same rules. They start from the same reference run, and get the unused run nearest to each proposal. They
start nothing that the budget cannot finish at its planned length, and running segments are never cut off, so no epochs
are lost at the end of the budget. They are charged the epochs that were recorded, and only a completed training counts
as a result.
"""

import copy
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.study import StudyDirection

from benchmarks.curve_tasks import BaselineReplay, ReplayResult, Task
from search.schedulers.bayesian.candidates import Candidate, TrainingSegment
from search.schedulers.bayesian.observations import SegmentOutcome
from search.schedulers.bayesian.policy import EXPLOITATION_TRAININGS, MultiFidelityPolicy
from search.schedulers.bayesian.search_space_transform import SearchSpaceTransform
from search.space.parameters import Parameter

STOCK_METHODS = ("random", "TPE", "TPE+ASHA", "TPE+ASHA, grace")


class RecordedPool:
    """A task's runs as a `CandidatePool`. With `shares_prefixes`, a run resumes from what its family has trained."""

    def __init__(self, task: Task, *, shares_prefixes: bool) -> None:
        self._task, self._shares_prefixes = task, shares_prefixes
        self.transform = SearchSpaceTransform([Parameter(key, FloatDistribution(0, 1)) for key in task.keys])
        repeat_counts: Counter[tuple[float, ...]] = Counter()
        self.candidates: list[Candidate] = []
        for index, (run, point) in enumerate(zip(task.runs, map(tuple, task.points.tolist()), strict=True)):
            # Some tasks have several runs with equal recorded settings. The baselines may use all of them, so they
            # must not count as duplicates for us either.
            choices = frozenset({("repeat", str(repeat_counts[point]))})
            repeat_counts[point] += 1
            schedule = run.planned_epochs, run.decays, run.warmup_epochs
            self.candidates.append(Candidate(index, point, *schedule, choices, run.cost))
        self.trained_epochs: dict[int, int] = {}  # By the index of a started run.

    def find_candidates(self, points: np.ndarray) -> Sequence[Candidate]:
        return [self.candidates[index] for index in self._task.find_nearest_runs(points, self.trained_epochs)]

    def list_schedule_variants(self, candidate: Candidate) -> Sequence[Candidate]:
        return [self.candidates[index] for index in self._get_shared_epochs(candidate)]

    def get_stored_prefix(self, candidate: Candidate) -> tuple[int, Mapping[int, float]]:
        epoch = self.trained_epochs.get(_get_run_index(candidate), 0)
        for index, shared_epochs in self._get_shared_epochs(candidate).items():
            epoch = max(epoch, min(shared_epochs, self.trained_epochs.get(index, 0)))
        return epoch, self._task.runs[_get_run_index(candidate)].get_scores_until(epoch) if epoch else {}

    def has_common_prefix(self, first: Candidate, second: Candidate, epoch: int) -> bool:
        return self._get_shared_epochs(first).get(_get_run_index(second), 0) >= epoch

    def _get_shared_epochs(self, candidate: Candidate) -> dict[int, int]:
        return self._task.shared_epochs[_get_run_index(candidate)] if self._shares_prefixes else {}


def _get_run_index(candidate: Candidate) -> int:
    assert isinstance(candidate.id, int)
    return candidate.id


class _RunningSegment(NamedTuple):
    end_time: int
    run_index: int
    last_epoch: int
    unplanned_epochs: int  # The recorded run's last epoch may differ from the one that was requested.


class PolicyReplay:
    """The product's `MultiFidelityPolicy`, with recorded runs in place of workers."""

    def __init__(
        self, task: Task, worker_count: int, seed: int, sampler: str | None = None, *, shares_prefixes: bool = False
    ) -> None:
        self._task, self._worker_count = task, worker_count
        self._pool = RecordedPool(task, shares_prefixes=shares_prefixes)
        self._policy = MultiFidelityPolicy(
            self._pool.candidates[task.select_reference_run_index(seed)], self._pool, seed, sampler
        )
        self._running: list[_RunningSegment] = []  # A heap.
        self.elapsed_epochs = 0
        self.used_epochs = 0  # Including those of running segments.
        self.completed_indices: list[int] = []

    def replay_budgets(self, budgets: Sequence[float]) -> list[ReplayResult]:
        """Return a result for each of the ascending `budgets`."""
        branches = map(self.copy_and_finish_search, budgets)
        return [self._task.create_result(branch.used_epochs, branch.completed_indices) for branch in branches]

    def copy_and_finish_search(self, budget: float) -> "PolicyReplay":
        """Return the finished search with `budget` full trainings. Call it with ascending budgets.

        To save time, searches with different budgets share their decisions until the policy starts to exploit.
        """
        budget_epochs = round(budget * self._task.mean_epochs)
        shared_epochs = budget_epochs - EXPLOITATION_TRAININGS * self._task.mean_epochs
        while self.used_epochs < shared_epochs and self._advance_search(budget_epochs):
            pass
        history = self._policy.history
        immutables = [self._pool.transform, self._pool.candidates, *history.candidates, *history.observations]
        branch = copy.deepcopy(self, {id(immutable): immutable for immutable in immutables})
        while branch._advance_search(budget_epochs):
            pass
        return branch

    def _advance_search(self, budget_epochs: int) -> bool:
        """Start a segment, or else wait for the next to end. Return False when the search is over."""
        has_idle_worker = len(self._running) < self._worker_count
        if has_idle_worker and (segment := self._policy.select_segment(budget_epochs - self.used_epochs)):
            self._start_segment(segment)
        elif self._running:
            self.elapsed_epochs = self._running[0].end_time
            while self._running and self._running[0].end_time == self.elapsed_epochs:
                self._end_segment(heapq.heappop(self._running))
        else:
            return False
        return True

    def _start_segment(self, segment: TrainingSegment) -> None:
        index, (first_epoch, _) = _get_run_index(segment.candidate), self._pool.get_stored_prefix(segment.candidate)
        run = self._task.runs[index]
        target_epoch = run.epochs if segment.until == run.planned_epochs else min(segment.until, run.epochs)
        # A segment that ends at an epoch without a recorded score is charged up to the next score.
        last_epoch = min(epoch for epoch in run.scores if epoch >= target_epoch)
        self._policy.history.on_segment_start(segment.candidate, segment.until)
        self._pool.trained_epochs[index] = first_epoch
        self.used_epochs += segment.until - first_epoch
        end_time = self.elapsed_epochs + last_epoch - first_epoch
        heapq.heappush(self._running, _RunningSegment(end_time, index, last_epoch, last_epoch - segment.until))

    def _end_segment(self, segment: _RunningSegment) -> None:
        index, run = segment.run_index, self._task.runs[segment.run_index]
        self._pool.trained_epochs[index] = segment.last_epoch
        self.used_epochs += segment.unplanned_epochs
        outcome = SegmentOutcome.COMPLETED if segment.last_epoch == run.epochs else SegmentOutcome.PAUSED
        scores = run.get_scores_until(segment.last_epoch)
        self._policy.history.on_segment_end(self._pool.candidates[index], scores, outcome)
        if outcome is SegmentOutcome.COMPLETED:
            self.completed_indices.append(index)


@dataclass(frozen=True)
class _TuneTrial:
    trial_id: str


class OptunaReplay(BaselineReplay):
    """Random search or Optuna's default TPE, with or without Ray Tune's ASHA, as `method` says.

    As in Ray's OptunaSearch, a trial that ASHA stops is reported to Optuna as complete, with its last score. If the
    task's runs have costs, the study has two objectives.
    """

    def __init__(self, task: Task, worker_count: int, seed: int, method: str) -> None:
        super().__init__(task, worker_count, seed)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.RandomSampler(seed) if method == "random" else optuna.samplers.TPESampler(seed=seed)
        directions = [StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE][: 2 if task.runs[0].cost else 1]
        self._study = optuna.create_study(directions=directions, sampler=sampler)
        self._distributions: dict[str, BaseDistribution] = {key: FloatDistribution(0, 1) for key in task.keys}
        self._trial_numbers: dict[int, int] = {}  # By run index.
        self._asha: Any = None
        if grace_period := {"TPE+ASHA": 1, "TPE+ASHA, grace": task.grace_period}.get(method):
            from ray.tune.schedulers import ASHAScheduler

            max_epochs = max(grace_period, *(run.epochs for run in task.runs))
            self._asha = ASHAScheduler("epoch", "score", "max", max_t=max_epochs + 1, grace_period=grace_period)

    def suggest_parameters(self) -> dict[str, float]:
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # It learns from the nearest run, as ours does.
        return trial.params

    def on_run_start(self, run_index: int) -> None:
        self._study.enqueue_trial(self.task.get_parameters(run_index))
        self._trial_numbers[run_index] = self._study.ask(self._distributions).number
        if self._asha:
            self._asha.on_trial_add(None, _TuneTrial(str(run_index)))

    def report_score(self, run_index: int, epoch: int, score: float, is_final: bool) -> bool:
        should_stop = is_final
        if self._asha and not is_final:
            decision = self._asha.on_trial_result(None, _TuneTrial(str(run_index)), {"epoch": epoch, "score": score})
            should_stop = decision == self._asha.STOP
        if should_stop:
            cost = self.task.runs[run_index].cost
            self._study.tell(self._trial_numbers[run_index], [score, cost] if cost else [score])
        return should_stop
