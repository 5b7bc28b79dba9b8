"""Runs commands with the code of this checkout or of a baseline checkout, so that one benchmark measures both."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
TASK_ARGUMENTS = ("-P", THIS_CHECKOUT / "benchmarks" / "checkout_tasks.py")  # Followed by the name of a task.


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", type=_parse_checkout, metavar="DIR", help="also measure this other checkout")


def _parse_checkout(text: str) -> Path:
    if not Path(text, "search", "run.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of this project: it has no search/run.py")
    return Path(text).resolve()


def run_python(checkout: Path, directory: Path, *arguments: object, expected_exit_code: int = 0) -> str:
    """Run Python in `directory` with the packages of `checkout`, and return its stdout."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(checkout)}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if result.returncode != expected_exit_code:
        sys.exit(f"{checkout}: {command[1:]} exited with {result.returncode}\n{result.stdout}{result.stderr}")
    return result.stdout
