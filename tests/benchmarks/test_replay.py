"""The replay benchmark's rules and statistics."""

import json
import sys

import numpy as np
import pytest

from benchmarks import replay
from benchmarks.curve_tasks import DEMO_CURVES_DIRECTORY, RecordedRun, ReplayResult, Task, load_tasks
from benchmarks.search_methods import STOCK_METHODS, OptunaReplay, PolicyReplay, RecordedPool


def write_toy_task(directory):
    """The runs of one `x` are a family, and differ from the first decay of either."""
    runs = [
        {
            "settings": {"x": x, "decay": decay},
            "planned": 12,
            "decays": [decay],
            "warmup": 0,
            "scores": {epoch: epoch * (100 - (x - 6) ** 2) + decay * (epoch > decay) for epoch in range(1, 13)},
            "family": str(x),
            "rates": [1] * decay + [0.1] * (12 - decay),
        }
        for x in range(10)
        for decay in (4, 6, 8)
    ]
    (directory / "toy.jsonl").write_text("\n".join(map(json.dumps, runs)))
    return load_tasks(directory)[0]


def create_case(baseline_results):
    """Our curve reaches a score with as many trainings."""
    curves = np.tile([[1.0, 1.0], [20.0, 20.0]], (len(next(iter(baseline_results.values()))), 1, 1))
    baselines = {method: np.array(results, float) for method, results in baseline_results.items()}
    return replay.Case("task", 1, 10, baselines, {replay.POLICY: curves})


@pytest.mark.parametrize(("shares_prefixes", "expected"), [(True, [4, 12, 6, 0]), (False, [0, 12, 0, 0])])
def test_only_a_familys_common_prefix_counts_as_stored(tmp_path, shares_prefixes, expected):
    pool = RecordedPool(write_toy_task(tmp_path), shares_prefixes=shares_prefixes)
    pool.trained_epochs = {1: 12}
    assert [pool.get_stored_prefix(candidate)[0] for candidate in pool.candidates[:4]] == expected


@pytest.mark.parametrize("worker_count", [1, 8])
def test_every_method_starts_from_the_reference_and_keeps_its_budget(worker_count):
    task = load_tasks(DEMO_CURVES_DIRECTORY)[0]
    reference_score = task.runs[task.select_reference_run_index(0)].final_score
    assert 0.69 <= np.mean([run.final_score < reference_score for run in task.runs]) <= 0.9
    baselines = [OptunaReplay(task, worker_count, 0, method) for method in STOCK_METHODS[:2]]
    for method in [PolicyReplay(task, worker_count, 0), *baselines]:
        smallest, larger = method.replay_budgets([1, 4])
        assert smallest == (1, reference_score)
        assert 3 < larger.trainings <= 4.1


def test_a_baselines_result_does_not_depend_on_the_other_budgets():
    task = load_tasks(DEMO_CURVES_DIRECTORY)[0]
    separate = [OptunaReplay(task, 8, 0, "TPE").replay_budgets([budget])[0] for budget in (5, 14)]
    assert OptunaReplay(task, 8, 0, "TPE").replay_budgets([5, 14]) == separate


def test_a_ratio_is_the_baselines_epochs_over_ours_for_its_score():
    case = create_case({"reached": [[10, 4]] * 2, "unreached": [[10, 21]] * 2})
    ratios = replay.summarize_cases([case], 2)["ratios"]
    assert ratios == pytest.approx({"reached": 2.5, "unreached": 10 / 18.75, "best": 10 / 18.75})


def test_best_is_scored_on_other_seeds_than_those_that_select_it():
    summary = replay.summarize_cases([create_case({"a": [[10, 10], [10, 2]], "b": [[10, 2], [10, 10]]})], 2)
    assert summary["ratios"] == pytest.approx({"a": 10 / 6, "b": 10 / 6, "best": 5})


def test_intervals_cover_the_true_ratio_at_about_their_nominal_rate():
    generator, covered_count = np.random.default_rng(0), 0
    for _ in range(60):
        case = create_case({"a": np.c_[np.full(30, 10), generator.normal(5, 2, 30)]})
        low, high = replay.summarize_cases([case], 30)["intervals"]["ratios"]["a"]
        covered_count += low < 2 < high
    assert 51 <= covered_count < 60


def test_the_hypervolume_is_the_area_under_the_pareto_front():
    runs = [RecordedRun({"x": cost}, {1: score}, 1, cost=cost) for cost, score in [(1, 2), (5, 6), (8, 1), (10, 7)]]
    expected = ((2 - 1) * (11 - 1) + (6 - 2) * (11 - 5)) / 11
    assert Task("toy", runs).create_result(3, [2, 1, 0]) == pytest.approx(ReplayResult(3, expected))


@pytest.mark.slow
def test_the_command_prints_its_ratios_and_reuses_its_cache(tmp_path, monkeypatch, capsys):
    write_toy_task(tmp_path)
    options = ["--curves", str(tmp_path), "--only-these", "--seeds", "2", "--budgets", "3", "5", "--processes", "1"]
    monkeypatch.setattr(sys, "argv", ["replay", *options, "--cache", str(tmp_path / "cache"), "--json"])
    replay.main()
    summary = json.loads(capsys.readouterr().out)
    assert list(summary["ratios"]) == list(summary["intervals"]["ratios"]) == [*STOCK_METHODS, "best"]
    assert (list(summary["tasks"]), list(summary["with_credit"]), len(summary["cases"])) == (["toy"], ["toy"], 4)
    monkeypatch.delattr(PolicyReplay, "replay_budgets")
    replay.main()
    assert json.loads(capsys.readouterr().out) == summary
