"""Running studies from Python. Every command imports this module, so its own imports are deferred."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type SpaceArgument = str | Path | Mapping[str, Any]


def run_study(
    space: SpaceArgument | Iterable[SpaceArgument],
    *,
    data: str | Path | None = None,
    output: str | Path = "runs",
    set: Mapping[str, Any] | Iterable[str] = (),
    seeds: int | str | None = None,
    dry_run: bool = False,
    keep_results: bool = False,
    score_on: str | Path | Iterable[str | Path] | None = None,
    restore: str | None = None,
    address: str | None = None,
    storage: str | Path | None = None,
    tracking_uri: str | None = None,
    gpus_per_trial: float | None = None,
    max_concurrent: int | None = None,
) -> pd.DataFrame:
    """Run studies with the options of `python -m search.run`, and return one row per trial.

    `space` is a space file, the name of a shipped space, a dict with the keys of a space file, or a list of these.
    The other JSON fields of the command are in the result's `attrs`. Invalid input raises `InputError`; a failed trial
    is a row whose status is "failed".
    """
    import pandas as pd

    from search.execution.entry_point import run_in_subprocess

    spaces = [space] if isinstance(space, str | os.PathLike | Mapping) else space
    if isinstance(set, Mapping):
        set = [f"{key}={_encode_json(value)}" for key, value in set.items()]
    options = {
        "space": [
            {"text": _encode_json(item, indent=2)} if isinstance(item, Mapping) else str(item) for item in spaces
        ],
        "data": data,
        "output": output,
        "tracking_uri": tracking_uri,
        "set": [set] if isinstance(set, str) else list(set),
        "seeds": seeds,
        "keep_results": keep_results,
        "score_on": [score_on] if isinstance(score_on, str | os.PathLike) else list(score_on or ()),
        "restore": restore,
        "dry_run": dry_run,
        "address": address,
        "storage": storage,
        "gpus_per_trial": gpus_per_trial,
        "max_concurrent": max_concurrent,
    }
    document = run_in_subprocess(_encode_json(options), sys.stderr)
    trials = pd.DataFrame(document.pop("trials"))
    trials.attrs.update(document)
    return trials


def _encode_json(value: Any, indent: int | None = None) -> str:
    """JSON is a subset of YAML 1.2, so the result is also valid in a space file and after `--set`."""
    import json

    try:
        return json.dumps(
            value, default=_convert_to_json_serializable, indent=indent, ensure_ascii=False, allow_nan=False
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"run_study: {error}") from None


def _convert_to_json_serializable(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # Arrays and scalars of NumPy, pandas and torch.
        return value.tolist()
    raise TypeError(f"{value!r:.80} is a {type(value).__name__}; use numbers, strings, paths, lists and dicts")
