"""The wall time of commands on small and large inputs. With --baseline, two checkouts alternate on each command."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.checkouts import TASK_ARGUMENTS, THIS_CHECKOUT, add_baseline_option, run_python


@dataclass(frozen=True)
class LatencyCase:
    """Arguments for Python. Cases run in order, in one directory per checkout."""

    label: str | None  # None for a setup step, which is not reported.
    arguments: tuple[object, ...]
    files: dict[str, str] = field(default_factory=dict)  # To write first, by name.
    repeat_count: int = 1
    expected_exit_code: int = 0


def list_command_cases() -> Iterator[LatencyCase]:
    run = "-m", "search.run"
    yield LatencyCase(None, (*run, "--help"))  # Compiles the bytecode.
    yield LatencyCase("--help", (*run, "--help"), repeat_count=5)
    invalid_space = {"invalid.yaml": "vary: {placment: [[conv4_6]]}"}
    yield LatencyCase("an error in a space file", (*run, "invalid.yaml"), invalid_space, 3, expected_exit_code=2)
    yield LatencyCase("--dry-run of Tables 3 to 8, cold", (*run, "paper/table[3-8]", "--dry-run"))
    yield LatencyCase("spaces/nla.yaml on the demo, 2 epochs", (*run, "nla", "--set=epochs=2"))
    yield LatencyCase("the same, with nothing to train", (*run, "nla", "--set=epochs=2"))


def list_planning_cases() -> Iterator[LatencyCase]:
    for trial_count in (1000, 10_000):
        milestones = [[10 + offset, 50] for offset in range(10)]
        vary = {"lr": np.geomspace(1e-4, 1e-3, trial_count // 100).tolist(), "milestones": milestones}
        files, arguments = {"large.yaml": f"vary: {vary}\nseeds: 10"}, ("-m", "search.run", "large.yaml", "--dry-run")
        yield LatencyCase(f"--dry-run of {trial_count:,} trials", arguments, files, repeat_count=3)


def list_workspace_cases(trial_counts: list[int]) -> Iterator[LatencyCase]:
    for trial_count in trial_counts:
        name = f"trials{trial_count}"
        vary = {"lr": np.geomspace(1e-4, 1e-3, trial_count // 20).tolist(), "r": [1, 2, 4, 8, 16]}
        space, output = f"{name}.yaml", f"--output={name}"
        files = {space: f"base: {{epochs: 10}}\nvary: {vary}\nseeds: 4"}
        yield LatencyCase(None, (*TASK_ARGUMENTS, "fill_store", space, output), files)
        for label, arguments in {
            "search.run, first record and report": ("search.run", space),
            "search.run, nothing to do": ("search.run", space),
            "search.run --dry-run": ("search.run", space, "--dry-run"),
            "search.status": ("search.status",),
            "reports": ("reports", name),
            "search.export": ("search.export", name),
            "search.clean": ("search.clean",),
        }.items():
            repeat_count = 3 if arguments[-1] in ("--dry-run", "search.clean") else 1
            yield LatencyCase(f"{trial_count:,} trials, {label}", ("-m", *arguments, output), repeat_count=repeat_count)


def measure_case_seconds(case: LatencyCase, sides: list[tuple[Path, Path]]) -> list[float]:
    """Return the median seconds on each side, which is a checkout and its working directory."""
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(case.repeat_count):
        for seconds, (checkout, directory) in zip(samples, sides, strict=True):
            for name, text in case.files.items():
                (directory / name).write_text(text)
            started_at = time.perf_counter()
            run_python(checkout, directory, *case.arguments, expected_exit_code=case.expected_exit_code)
            seconds.append(time.perf_counter() - started_at)
    return [statistics.median(seconds) for seconds in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_groups = ["commands", "planning", "workspaces"]
    parser.add_argument("--only", nargs="+", choices=[*default_groups, "readme"], default=default_groups)
    parser.add_argument("--trials", nargs="+", type=int, default=[20, 2000], help="workspace sizes, from 20")
    add_baseline_option(parser)
    arguments = parser.parse_args()
    groups = {
        "commands": list_command_cases(),
        "planning": list_planning_cases(),
        "workspaces": list_workspace_cases(arguments.trials),
        "readme": iter([LatencyCase("spaces/nla.yaml on the demo", ("-m", "search.run", "nla"))]),
    }
    checkouts = [THIS_CHECKOUT, *filter(None, [arguments.baseline])]
    for group in arguments.only:
        with tempfile.TemporaryDirectory() as parent:
            sides = [(checkout, Path(tempfile.mkdtemp(dir=parent))) for checkout in checkouts]
            for case in groups[group]:
                seconds, *baseline_seconds = measure_case_seconds(case, sides)
                comparison = "".join(f"; baseline {value:.2f} s ({seconds / value:.2f}×)" for value in baseline_seconds)
                if case.label:
                    print(f"{case.label}: {seconds:.2f} s{comparison}", flush=True)


if __name__ == "__main__":
    main()
