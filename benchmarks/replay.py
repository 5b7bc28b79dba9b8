"""Replay recorded searches through our open search, beside random search, TPE, and TPE with ASHA.

A ratio is the epochs that a baseline uses within a budget, over those that we need to reach its mean result. `best` is
the baseline with the lowest ratio for each task, budget and worker count: it is selected on half of the seeds and
scored on the other half, both ways round. Intervals are 95% percentile intervals of a bootstrap over seeds.

Syne Tune's CQR is included if `benchmarks.syne_tune_baseline` has written its results to `--cache`.
"""

import argparse
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.curve_tasks import (
    ReplayResult,
    ReplayResultCache,
    Task,
    add_task_arguments,
    format_budget,
    select_tasks,
)
from benchmarks.search_methods import STOCK_METHODS, OptunaReplay, PolicyReplay

CQR = "CQR"
BEST = "best"
POLICY = "ours"
POLICY_WITH_PREFIXES = "ours with shared prefixes"
COMPARED_VERSION = "compared version"
HELD_OUT_TASKS = ("resnets-steps", "translation-en-ja", "translation-so-en")  # No constant was tuned on these.

# Our budgets grow by this factor until they pass the baselines' largest. A result that we have not reached by then
# counts as reached at UNREACHED_BUDGET_FACTOR times that largest budget.
BUDGET_GROWTH_FACTOR = 1.25
UNREACHED_BUDGET_FACTOR = 1.875
BOOTSTRAP_SAMPLE_COUNT = 1000
MIN_INTERVAL_SEEDS = 4  # With fewer, a half has one seed, which resampling cannot vary.


@dataclass(frozen=True)
class Case:
    """Results are arrays [seeds, ...] whose last axis is a `ReplayResult`."""

    task: str
    worker_count: int
    budget: int
    baseline_results: dict[str, np.ndarray]  # [seeds, 2], by method.
    curves: dict[str, np.ndarray]  # [seeds, our budgets, 2], by variant of our search.


def list_our_budgets(max_budget: int) -> list[float]:
    budgets = [1.0]
    while budgets[-1] <= max_budget:
        budgets.append(max(budgets[-1] * BUDGET_GROWTH_FACTOR, budgets[-1] + 1))
    return budgets


def replay_seed(job: tuple[int, Task, int], arguments: argparse.Namespace) -> dict[str, list[ReplayResult]]:
    """Return each method's results by budget, for one seed, task and worker count."""
    (seed, task, worker_count), cache = job, ReplayResultCache(arguments.cache)
    our_budgets, label = list_our_budgets(max(arguments.budgets)), arguments.sampler or "default"
    create_ours = partial(PolicyReplay, task, worker_count, seed, arguments.sampler)
    methods: dict[str, tuple[str, Sequence[float], Callable[[], Any]]] = {POLICY: (label, our_budgets, create_ours)}
    if any(task.shared_epochs):
        methods[POLICY_WITH_PREFIXES] = f"{label}+prefixes", our_budgets, partial(create_ours, shares_prefixes=True)
    for method in STOCK_METHODS:
        methods[method] = method, arguments.budgets, partial(OptunaReplay, task, worker_count, seed, method)
    results = {}
    with threadpool_limits(1):
        for method, (cache_name, budgets, create_replay) in methods.items():
            results[method] = cache.get_or_compute((task, cache_name, worker_count, seed), budgets, create_replay)
    for method, cache_name, budgets in [
        (CQR, CQR, arguments.budgets),
        (COMPARED_VERSION, arguments.compare, our_budgets),
    ]:
        stored = cache.read_results(task, cache_name, worker_count, seed) if cache_name else {}
        if stored.keys() >= set(labels := [format_budget(budget) for budget in budgets]):
            results[method] = [stored[label] for label in labels]
    return results


def collect_cases(tasks: Sequence[Task], arguments: argparse.Namespace) -> list[Case]:
    jobs = list(itertools.product(range(arguments.seeds), tasks, arguments.workers))
    by_case: dict[tuple[str, int], list[dict[str, list[ReplayResult]]]] = defaultdict(list)
    with ProcessPoolExecutor(arguments.processes) as executor:
        outputs = (map if arguments.processes == 1 else executor.map)(partial(replay_seed, arguments=arguments), jobs)
        for (_, task, worker_count), output in zip(jobs, outputs, strict=True):
            by_case[task.name, worker_count].append(output)
    has_cqr = all(CQR in output for outputs_by_seed in by_case.values() for output in outputs_by_seed)
    cases = []
    for (task_name, worker_count), outputs_by_seed in by_case.items():
        arrays = {
            method: np.array([output[method] for output in outputs_by_seed])
            for method in outputs_by_seed[0]
            if all(method in output for output in outputs_by_seed)
        }
        curves = {name: arrays[name] for name in (POLICY, POLICY_WITH_PREFIXES, COMPARED_VERSION) if name in arrays}
        for index, budget in enumerate(arguments.budgets):
            baselines = {method: arrays[method][:, index] for method in (*STOCK_METHODS, *[CQR] * has_cqr)}
            cases.append(Case(task_name, worker_count, budget, baselines, curves))
    return cases


def interpolate_required_trainings(curves: np.ndarray, scores: np.ndarray, max_budget: int) -> np.ndarray:
    """Return the trainings with which each of `curves` [samples, budgets, 2] first reaches its entry of `scores`."""
    is_reached = curves[..., 1] >= scores[:, None] - 1e-9
    rows, first_reached = np.arange(len(curves)), is_reached.argmax(1)
    before, after = curves[rows, np.maximum(first_reached - 1, 0)], curves[rows, first_reached]
    # Not one expression: mypy does not finish resolving NumPy's overloads if these calls are nested.
    score_gains: np.ndarray = (after[:, 1] - before[:, 1]).clip(min=1e-12)
    fraction: np.ndarray = ((scores - before[:, 1]) / score_gains).clip(0, 1)
    trainings = before[:, 0] + fraction * (after[:, 0] - before[:, 0])
    return np.where(is_reached.any(1), np.maximum(trainings, 1), UNREACHED_BUDGET_FACTOR * max_budget)


def draw_bootstrap_seed_weights(seed_count: int) -> np.ndarray:
    """Return seed counts [2 halves, 1 + bootstrap samples, seeds]; the first sample is the data as it is.

    Each half is resampled on its own, so that `best` is never selected and scored on the same seed.
    """
    generator, weights = np.random.default_rng(0), np.zeros((2, 1 + BOOTSTRAP_SAMPLE_COUNT, seed_count))
    for half in range(2):
        size = len(range(half, seed_count, 2))
        resampled = generator.multinomial(size, np.full(size, 1 / size), BOOTSTRAP_SAMPLE_COUNT)
        weights[half, :, half::2] = np.vstack([np.ones(size), resampled])
    return weights


def compute_log_ratios(case: Case, variant: str, seed_weights: np.ndarray, max_budget: int) -> dict[str, np.ndarray]:
    """Return the log ratio [1 + bootstrap samples] against each baseline and `best`."""

    def compute_weighted_log_ratios(weights: np.ndarray) -> np.ndarray:
        weights = weights / weights.sum(1, keepdims=True)
        curves = np.tensordot(weights, case.curves[variant], 1)
        means = [weights @ results for results in case.baseline_results.values()]
        return np.log([mean[:, 0] / interpolate_required_trainings(curves, mean[:, 1], max_budget) for mean in means])

    even, odd = map(compute_weighted_log_ratios, seed_weights)
    samples = np.arange(even.shape[1])
    best = (even[odd.argmin(0), samples] + odd[even.argmin(0), samples]) / 2
    return dict(zip(case.baseline_results, compute_weighted_log_ratios(seed_weights.sum(0)), strict=True)) | {
        BEST: best
    }


def summarize_cases(cases: Sequence[Case], seed_count: int) -> dict[str, Any]:
    seed_weights, max_budget = draw_bootstrap_seed_weights(seed_count), max(case.budget for case in cases)
    log_ratios = [
        {variant: compute_log_ratios(case, variant, seed_weights, max_budget) for variant in case.curves}
        for case in cases
    ]

    def compute_mean_ratios_by_group(
        get_group: Callable[[Case], Any], variant: str = POLICY
    ) -> dict[Any, dict[str, np.ndarray]]:
        """Return the geometric mean ratios [1 + bootstrap samples], by group and method."""
        groups = defaultdict(list)
        for case, by_variant in zip(cases, log_ratios, strict=True):
            if variant in by_variant:
                groups[get_group(case)].append(by_variant[variant])
        return {
            group: {method: np.exp(np.mean([row[method] for row in rows], axis=0)) for method in rows[0]}
            for group, rows in groups.items()
        }

    overall = compute_mean_ratios_by_group(lambda case: "All")["All"]
    sections: dict[str, Any] = {
        "tasks": compute_mean_ratios_by_group(lambda case: case.task),
        "groups": compute_mean_ratios_by_group(lambda case: "Held out" if case.task in HELD_OUT_TASKS else "Other"),
        "workers": compute_mean_ratios_by_group(lambda case: case.worker_count),
        "ratios": overall,
        "with_credit": compute_mean_ratios_by_group(lambda case: case.task, POLICY_WITH_PREFIXES),
    }
    if all(COMPARED_VERSION in case.curves for case in cases):
        compared = compute_mean_ratios_by_group(lambda case: "All", COMPARED_VERSION)["All"]
        sections["relative_to_compared"] = {method: overall[method] / compared[method] for method in overall}
    return _map_nested_arrays(sections, lambda samples: float(samples[0])) | {
        "intervals": _map_nested_arrays(sections, lambda samples: np.quantile(samples[1:], [0.025, 0.975]).tolist()),
        "seeds": seed_count,
        "cases": [_describe_case(case, by_variant) for case, by_variant in zip(cases, log_ratios, strict=True)],
    }


def _map_nested_arrays(tree: Any, function: Callable[[np.ndarray], Any]) -> Any:
    return (
        {key: _map_nested_arrays(value, function) for key, value in tree.items()}
        if isinstance(tree, dict)
        else function(tree)
    )


def _describe_case(case: Case, log_ratios: dict[str, dict[str, np.ndarray]]) -> dict[str, Any]:
    ratios = _map_nested_arrays(log_ratios, lambda samples: float(np.exp(samples[0])))
    return {
        "task": case.task,
        "workers": case.worker_count,
        "budget": case.budget,
        "stock": _map_nested_arrays(
            case.baseline_results, lambda results: ReplayResult(*results.mean(0).tolist())._asdict()
        ),
        "ratios": ratios[POLICY],
        "ratios_with_credit": ratios.get(POLICY_WITH_PREFIXES),
    }


def format_table(summary: dict[str, Any]) -> str:
    def list_rows(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        rows = values["tasks"] | {f"{group} tasks": row for group, row in values["groups"].items()}
        rows |= {f"All, {count} at a time": row for count, row in values["workers"].items()} | {"All": values["ratios"]}
        rows |= {f"{task}, with credit for shared prefixes": row for task, row in values["with_credit"].items()}
        if "relative_to_compared" in values:
            rows["All, relative to the compared version"] = values["relative_to_compared"]
        return rows

    methods, intervals = list(summary["ratios"]), list_rows(summary["intervals"])
    lines = [f"| Task ({summary['seeds']} seeds) | {' | '.join(methods)} |", "|---" * (len(methods) + 1) + "|"]
    cell_format = "{:.2f} ({:.2f}–{:.2f})" if summary["seeds"] >= MIN_INTERVAL_SEEDS else "{:.2f}"
    for name, row in list_rows(summary).items():
        cells = (cell_format.format(row[method], *intervals[name][method]) for method in methods)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_task_arguments(parser)
    parser.add_argument("--sampler", choices=["tpe", "qmc", "random", "gp"], help="in place of our default")
    parser.add_argument("--compare", metavar="NAME", help="another version or sampler of ours, by its name in --cache")
    parser.add_argument("--processes", type=int, metavar="N", help="the default is one per core")
    parser.add_argument("--json", action="store_true", help="print JSON, with every case")
    arguments = parser.parse_args()
    tasks = select_tasks(parser, arguments)
    arguments.budgets = sorted(set(arguments.budgets))
    arguments.seeds = max(2, arguments.seeds)  # `best` needs one to select and one to score.
    summary = summarize_cases(collect_cases(tasks, arguments), arguments.seeds)
    if arguments.compare and "relative_to_compared" not in summary:
        parser.error(f"--compare {arguments.compare}: --cache lacks its results for some tasks, seeds or budgets")
    print(json.dumps(summary, indent=2) if arguments.json else format_table(summary))


if __name__ == "__main__":
    main()
