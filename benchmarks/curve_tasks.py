"""Recorded learning curves as tasks on which search methods are replayed, and a disk cache of the results.

A task is a `.jsonl` file with one run per line:

    settings  the hyperparameters, as numbers
    planned   the epoch count that a search method knows in advance
    decays    the epochs after which the learning rate drops, if known
    warmup    the warm-up epochs, if known
    scores    by epoch, higher is better. The last is the final score, and may come before or after `planned`
    family    optional, with `rates`: identifies the recipe apart from its schedule
    rates     the learning rate of each epoch. Runs of one family are identical for as long as their rates agree
    cost      optional: the inference cost, for a search with two objectives

This module needs only NumPy and SciPy, so that a baseline can import it in another environment.
"""

import argparse
import copy
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial.distance import cdist

DEMO_CURVES_DIRECTORY = Path(__file__).parent / "curves"
REFERENCE_QUANTILE_RANGE = (0.7, 0.9)
REFERENCE_COST_FACTOR = 1.1
GRACE_FRACTION = 1 / 9  # Of a full training, for the baselines that have a grace period.


@dataclass(frozen=True)
class RecordedRun:
    settings: dict[str, float]
    scores: dict[int, float]
    planned_epochs: int
    decays: tuple[int, ...] = ()
    warmup_epochs: int = 0
    family: str | None = None
    rates: tuple[float, ...] = ()
    cost: float = 0.0

    @cached_property
    def epochs(self) -> int:
        return max(self.scores)

    @property
    def final_score(self) -> float:
        return self.scores[self.epochs]

    def get_scores_until(self, last_epoch: int) -> dict[int, float]:
        return {epoch: score for epoch, score in self.scores.items() if epoch <= last_epoch}


class ReplayResult(NamedTuple):
    trainings: float  # Epochs used, in full-training equivalents.
    score: float  # The best final score; with two objectives, the hypervolume.


class Task:
    """Methods propose points in the unit cube of rank-normalised settings, and get the nearest unused run."""

    def __init__(self, name: str, runs: list[RecordedRun]) -> None:
        self.name, self.runs = name, runs
        self.keys = [key for key in runs[0].settings if len({run.settings[key] for run in runs}) > 1]
        ranks = [np.unique([run.settings[key] for run in runs], return_inverse=True)[1] for key in self.keys]
        self.points = np.stack([(rank + 0.5) / (rank.max() + 1) for rank in ranks], axis=1)
        self.mean_epochs = float(np.mean([run.epochs for run in runs]))
        self.grace_period = max(2, round(self.mean_epochs * GRACE_FRACTION))
        self.shared_epochs = _count_shared_epochs(runs)

    def __deepcopy__(self, memo: dict[int, object]) -> "Task":
        """A task is immutable, so copies of a replay share it."""
        return self

    def select_reference_run_index(self, seed: int) -> int:
        """Return the index of a run that is good but not the best, like a published recipe."""
        order = np.argsort([run.final_score for run in self.runs], kind="stable")
        return int(order[int(random.Random(seed).uniform(*REFERENCE_QUANTILE_RANGE) * len(order))])

    def find_nearest_runs(self, points: np.ndarray, used_indices: Iterable[int]) -> list[int]:
        """Return the index of the nearest unused run for each of `points` [count, keys]; none if all are used."""
        unused = np.delete(np.arange(len(self.runs)), list(used_indices))
        return unused[cdist(points, self.points[unused], "sqeuclidean").argmin(1)].tolist() if unused.size else []

    def create_result(self, used_epochs: int, completed_indices: Sequence[int]) -> ReplayResult:
        """The hypervolume's reference point is the task's worst score and a little more than its highest cost."""
        completed_runs = [self.runs[index] for index in completed_indices]
        best_score = min(run.final_score for run in self.runs)
        if not self.runs[0].cost:
            return ReplayResult(
                used_epochs / self.mean_epochs, max([best_score, *(run.final_score for run in completed_runs)])
            )
        max_cost, hypervolume = REFERENCE_COST_FACTOR * max(run.cost for run in self.runs), 0.0
        for run in sorted(completed_runs, key=lambda run: run.cost):
            hypervolume += max(0, run.final_score - best_score) * (1 - run.cost / max_cost)
            best_score = max(best_score, run.final_score)
        return ReplayResult(used_epochs / self.mean_epochs, hypervolume)

    def get_parameters(self, run_index: int) -> dict[str, float]:
        return dict(zip(self.keys, self.points[run_index].tolist(), strict=True))


class Replay(Protocol):
    def replay_budgets(self, budgets: Sequence[float]) -> list[ReplayResult]:
        """Return a result for each of the ascending `budgets`, which are in full trainings."""


class BaselineReplay(ABC):
    """A search method that starts runs and may stop them early, but never resumes one."""

    def __init__(self, task: Task, worker_count: int, seed: int) -> None:
        self.task, self.worker_count, self.seed = task, worker_count, seed
        self.started_indices: list[int] = []
        self._running_epochs: dict[int, int] = {}  # By run index.
        self._used_epochs = 0
        self._completed_indices: list[int] = []

    @abstractmethod
    def suggest_parameters(self) -> dict[str, float]: ...

    @abstractmethod
    def on_run_start(self, run_index: int) -> None: ...

    @abstractmethod
    def report_score(self, run_index: int, epoch: int, score: float, is_final: bool) -> bool:
        """Return whether the method stops the run."""

    def replay_budgets(self, budgets: Sequence[float]) -> list[ReplayResult]:
        """Return a result for each of the ascending `budgets`. They share one search until a budget binds."""
        results = []
        for budget in budgets:
            budget_epochs = math.ceil(budget * self.task.mean_epochs)
            while self._start_runs_within_budget(budget_epochs) and self._running_epochs:
                self._advance_running_runs_by_one_epoch()
            branch = copy.deepcopy(self)
            while branch._running_epochs:
                branch._advance_running_runs_by_one_epoch()
                branch._start_runs_within_budget(budget_epochs)
            results.append(self.task.create_result(branch._used_epochs, branch._completed_indices))
        return results

    def _start_runs_within_budget(self, budget_epochs: int) -> bool:
        """Fill the idle workers. Return False if the budget prevents a start."""
        task, running = self.task, self._running_epochs
        while len(running) < self.worker_count and len(self.started_indices) < len(task.runs):
            run_index = task.select_reference_run_index(self.seed)
            if self.started_indices:
                committed = sum(max(0, task.runs[index].planned_epochs - epoch) for index, epoch in running.items())
                if self._used_epochs + committed + task.mean_epochs > budget_epochs:
                    return False
                parameters = self.suggest_parameters()
                point = [parameters[key] for key in task.keys]
                (run_index,) = task.find_nearest_runs(np.array([point]), self.started_indices)
            self.started_indices.append(run_index)
            self.on_run_start(run_index)
            running[run_index] = 0
        return True

    def _advance_running_runs_by_one_epoch(self) -> None:
        for run_index in list(self._running_epochs):
            run = self.task.runs[run_index]
            epoch = self._running_epochs[run_index] = self._running_epochs[run_index] + 1
            self._used_epochs += 1
            if epoch not in run.scores:
                continue
            is_final = epoch == run.epochs
            if self.report_score(run_index, epoch, run.scores[epoch], is_final) or is_final:
                del self._running_epochs[run_index]
            if is_final:
                self._completed_indices.append(run_index)


@dataclass(frozen=True)
class ReplayResultCache:
    """One JSON file per task, method, worker count and seed. Without a `directory`, nothing is stored."""

    directory: Path | None

    def read_results(self, task: Task, method: str, worker_count: int, seed: int) -> dict[str, ReplayResult]:
        """Return the stored results by budget label."""
        path = self._get_path(task, method, worker_count, seed)
        stored = json.loads(path.read_text()) if path and path.exists() else {}
        return {label: ReplayResult(*result) for label, result in stored.items()}

    def get_or_compute(
        self,
        key: tuple[Task, str, int, int],
        budgets: Sequence[float],
        create_replay: Callable[[], Replay],
    ) -> list[ReplayResult]:
        """Return a result per budget. `key` is the task, method, worker count and seed."""
        results, labels = self.read_results(*key), [format_budget(budget) for budget in budgets]
        if not results.keys() >= set(labels):
            results |= zip(labels, create_replay().replay_budgets(budgets), strict=True)
            if path := self._get_path(*key):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_suffix(".tmp").write_text(json.dumps(results))
                path.with_suffix(".tmp").replace(path)
        return [results[label] for label in labels]

    def _get_path(self, task: Task, method: str, worker_count: int, seed: int) -> Path | None:
        return self.directory and self.directory / task.name / method / f"{worker_count}-{seed}.json"


def format_budget(budget: float) -> str:
    return f"{budget:g}"


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--curves", type=Path, metavar="DIR", help="a directory with a .jsonl file for each task")
    parser.add_argument("--only-these", action="store_true", help="leave out the demo's curves")
    parser.add_argument("--seeds", type=int, default=12, metavar="N")
    parser.add_argument("--budgets", type=int, nargs="+", default=[10, 25], metavar="N", help="in full trainings")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8], metavar="N", help="simulated worker counts")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="store and reuse each replay's result here")


def select_tasks(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Task]:
    """Validate the arguments of `add_task_arguments` and load the tasks that they name."""
    if min(arguments.seeds, *arguments.budgets, *arguments.workers) < 1:
        parser.error("--seeds, --budgets and --workers must be at least 1")
    tasks = load_tasks(arguments.curves) if arguments.curves else []
    if not tasks and (arguments.curves or arguments.only_these):
        parser.error("--curves must name a directory with .jsonl files")
    names = {task.name for task in tasks}
    demo_tasks = [] if arguments.only_these else load_tasks(DEMO_CURVES_DIRECTORY)
    return tasks + [task for task in demo_tasks if task.name not in names]


def load_tasks(directory: Path) -> list[Task]:
    return [
        Task(path.stem, [_parse_run(line) for line in path.read_text().splitlines() if line.strip()])
        for path in sorted(directory.glob("*.jsonl"))
    ]


def _parse_run(line: str) -> RecordedRun:
    fields = json.loads(line)
    return RecordedRun(
        fields["settings"],
        {int(epoch): score for epoch, score in fields["scores"].items()},
        fields["planned"],
        tuple(fields.get("decays", ())),
        fields.get("warmup", 0),
        fields.get("family"),
        tuple(fields.get("rates", ())),
        fields.get("cost", 0.0),
    )


def _count_shared_epochs(runs: list[RecordedRun]) -> list[dict[int, int]]:
    """Return, for each run, the length of its common prefix with each other run of its family."""
    return [
        {
            index: int(np.cumprod([a == b for a, b in zip(run.rates, other.rates, strict=False)]).sum())
            for index, other in enumerate(runs if run.family is not None else ())
            if other.family == run.family and other is not run
        }
        for run in runs
    ]
