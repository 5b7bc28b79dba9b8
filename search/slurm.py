"""Print an sbatch script that runs a search on one or several Slurm nodes, and resumes after the time limit."""

import argparse
import contextlib
import os
import sys
from importlib.resources import files

from mdfe.cli import command_line
from mdfe.errors import InputError
from search.run import create_parser as create_run_parser


def print_sbatch_script_or_run_job(arguments: argparse.Namespace) -> command_line.CommandResult:
    if arguments.job is None:
        script = files("search.backends").joinpath("search.sbatch").read_text()
        print(script, end="")
        return {"script": script}, True
    run_arguments = create_run_parser().parse_args(arguments.job)
    if "SLURMD_NODENAME" not in os.environ:
        raise InputError("--job is for the sbatch script; submit that, or use python -m search.run")
    if run_arguments.address:
        raise InputError("--address: a Slurm job trains on its own nodes; omit the option")
    from mdfe.io.locking import get_cache_directory
    from search.backends.slurm import run_slurm_job

    with contextlib.redirect_stdout(sys.stderr):  # The job's output is the search's, which may be JSON.
        sys.exit(
            run_slurm_job(
                [sys.executable, "-m", "search.run", *arguments.job], get_cache_directory(run_arguments.output)
            )
        )


def create_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("search.slurm", __doc__)
    parser.add_argument("--job", nargs=argparse.REMAINDER, help="used by the script: the arguments of search.run")
    return parser


if __name__ == "__main__":
    command_line.run_command(create_parser(), print_sbatch_script_or_run_job)
