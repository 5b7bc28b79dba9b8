"""The library call behind `search.run` and `search.run_study`, which makes it in a child process.

A run initialises Ray, installs signal handlers and sets environment variables. The child process isolates these
from the caller, which may be a notebook, a thread, or a program with its own Ray.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from mdfe.cli.command_line import CommandResult, describe_error, prepare_process
from mdfe.errors import InputError

if TYPE_CHECKING:
    from search.execution.request import RunOptions

_EXCEPTION_TYPES: dict[str, type[BaseException]] = {
    "input": InputError,
    "system": RuntimeError,
    "interrupt": KeyboardInterrupt,
}


def run_or_plan_studies(options: RunOptions) -> CommandResult:
    """Plan the studies and, unless this is a dry run, run them. Return the JSON document and whether all succeeded."""
    from search.execution.request import create_request

    request = create_request(options)  # Before the slower imports, so that invalid input is reported quickly.
    if options.dry_run:
        from search.execution.planning import plan_dry_run

        return plan_dry_run(request), True
    from search.execution.runner import run_studies

    return run_studies(request)


def run_in_subprocess(options_json: str, log: TextIO) -> dict[str, Any]:
    """Return the JSON document for the `RunOptions` in `options_json`. The child's output is copied to `log`."""
    python_path = os.pathsep.join(
        filter(None, [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as directory:
        options_path, response_path = Path(directory, "options.json"), Path(directory, "response.json")
        options_path.write_text(options_json, encoding="utf-8", errors="surrogateescape")
        with subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, options_path, response_path],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | {"PYTHONPATH": python_path},
        ) as child:
            try:
                _copy_child_output_to_log(child, log)
            except KeyboardInterrupt:
                child.terminate()  # Running trials finish their epoch and write a checkpoint.
                _copy_child_output_to_log(child, log)
                raise
        if not response_path.exists():
            raise RuntimeError(f"the study's process ended with exit code {child.returncode}; see its output above")
        response = json.loads(response_path.read_text())
    if "error_type" in response:
        raise _EXCEPTION_TYPES[response["error_type"]](response["message"])
    return response["document"]


def _copy_child_output_to_log(child: subprocess.Popen[str], log: TextIO) -> None:
    for line in child.stdout or ():
        print(line, end="", file=log, flush=True)


def _run_studies_and_build_response(options_json: str) -> dict[str, Any]:
    try:
        from search.execution.request import parse_options

        return {"document": run_or_plan_studies(parse_options(json.loads(options_json)))[0]}
    except (InputError, OSError) as error:
        return {"error_type": "input" if isinstance(error, InputError) else "system", "message": describe_error(error)}
    except KeyboardInterrupt:
        return {"error_type": "interrupt", "message": "the study's process was interrupted"}


if __name__ == "__main__":
    prepare_process()
    options_text = Path(sys.argv[1]).read_text(encoding="utf-8", errors="surrogateescape")
    Path(sys.argv[2]).write_text(
        json.dumps(_run_studies_and_build_response(options_text), default=str, allow_nan=False)
    )
