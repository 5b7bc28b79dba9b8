"""Train the paper's recipe on a whole benchmark through `search.run`, and compare with the published figures."""

import argparse
import json
from pathlib import Path
from statistics import mean

from mdfe.cli import command_line
from mdfe.datasets.dataset import identify_benchmark
from mdfe.datasets.loading import read_dataset
from mdfe.errors import InputError
from search import run_study
from search.storage.result_store import ResultStore
from search.study.trial import create_outcome_from_stored_result

CITATION = "Bai and Rong, Scientific Reports 14:31386 (2024), Tables 9 and 11; GPU-hours on one RTX 3080"
# With one true match per query, mPSO equals mAP. The paper's mPSO for VRIC and VehicleID does not, and is omitted.
PUBLISHED: dict[str, dict[str, float]] = {
    "VeRi-776": {"mAP": 80.33, "mPSO": 43.47, "Rank1": 97.01, "gpu_hours": 5.6},
    "VRIC": {"mAP": 86.58, "Rank1": 80.75, "gpu_hours": 7.2},
    "VehicleID": {"mAP": 89.24, "Rank1": 83.66, "gpu_hours": 10.1},  # The test list of 800 identities.
}
METRICS = ("mAP", "mPSO", "Rank1")


def reproduce_paper(arguments: argparse.Namespace) -> command_line.CommandResult:
    dataset = read_dataset(arguments.data)
    benchmark = identify_benchmark(dataset.train, dataset.tests)
    if benchmark not in PUBLISHED:
        raise InputError(
            f"--data {arguments.data} has {len(dataset.train):,} training images and is not a whole copy of "
            f"{', '.join(PUBLISHED)}, so there is no published score to compare with; use search.run"
        )
    arguments.output.mkdir(parents=True, exist_ok=True)
    space_path = arguments.output / "reproduce.yaml"
    space_path.write_text("name: reproduce\nsplit: test\n")
    trials = run_study(
        space_path, data=arguments.data, output=arguments.output, seeds=arguments.seeds, set=arguments.set
    )
    if (unfinished := trials[trials.status != "finished"]).size:
        print(f"{len(unfinished)} of {len(trials)} seeds did not finish: {unfinished.cause.iloc[0]}")
        return {"benchmark": benchmark, "ours": None, "published": PUBLISHED[benchmark]}, False
    store = ResultStore(str(arguments.output.resolve() / "store"))
    outcomes = [create_outcome_from_stored_result(result) for key in trials.key if (result := store.get_result(key))]
    devices = sorted({device for outcome in outcomes for device in outcome.devices})
    measured = {metric: float(trials[metric].mean()) for metric in METRICS}
    measured["gpu_hours"] = mean(outcome.hours for outcome in outcomes)
    print(f"\n{benchmark}, mean of {len(trials)} seeds, on {', '.join(devices)}")
    if arguments.set:
        print(f"This is not the paper's recipe: {json.dumps(arguments.set)}")
    print(f"{'':10}{'Ours':>8}{'Published':>11}")
    for name, value in measured.items():
        published = PUBLISHED[benchmark].get(name)
        print(f"{name:10}{value:8.2f}{'–' if published is None else f'{published:.2f}':>11}")
    print(f"Published: {CITATION}.")
    document = {"benchmark": benchmark, "ours": measured, "published": PUBLISHED[benchmark]}
    return document | {"devices": devices, "seeds": len(trials), "set": arguments.set}, True


if __name__ == "__main__":
    parser = command_line.create_parser("benchmarks.reproduce", __doc__)
    parser.add_argument(
        "--data", type=command_line.parse_path, required=True, metavar="PATH", help=", ".join(PUBLISHED)
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="trainings to average (1)")
    parser.add_argument(
        "--output", type=command_line.parse_path, default=Path("runs"), metavar="DIR", help="the workspace (runs/)"
    )
    command_line.add_set_option(parser)
    command_line.run_command(parser, reproduce_paper)
