"""Collecting what is needed to repeat a study."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from mdfe.errors import redact_credentials
from mdfe.io.recipe_file import PARTS_KEY
from reports.schema import Provenance, SourceFile
from search.space.schema import Space
from search.study.trial import Trial

# Options that choose where and how work is done or reused. In an empty directory they have no effect on a score.
_LOCATION_OPTIONS = {"output", "storage", "tracking_uri", "address", "keep_results", "restore"}
_UNRECORDED_ARGUMENTS = {"space", "json", "dry_run", "_given"}


def collect_provenance(space: Space, arguments: Mapping[str, Any], resolved_options: Mapping[str, Any]) -> Provenance:
    """`resolved_options` replace those in `arguments` that depend on the working directory or the environment."""
    options = {name: value for name, value in arguments.items() if name not in _UNRECORDED_ARGUMENTS}
    parts = SourceFile(PurePath(space.parts.path).name, space.parts.source) if space.parts else None
    repeat_options = {name: value for name, value in options.items() if name not in _LOCATION_OPTIONS}
    repeat_options |= {**resolved_options, "set": _build_repeat_command_settings(space, arguments["set"], parts)}
    return Provenance(
        command=_format_command(arguments["space"], options),
        repeat_command=_format_command([f"./{space.path.name}"], repeat_options),
        space=SourceFile(space.path.name, space.source),
        parts=parts,
    )


def add_weights_and_device_to_provenance(provenance: Provenance, trials: Sequence[Trial], device: str) -> Provenance:
    """Add what planning has resolved: the hashes of weights files, and the CPU, which a GPU would otherwise replace."""
    command = provenance.repeat_command
    if device == "cpu" and not any(word.startswith("--gpus-per-trial=") for word in shlex.split(command)):
        command += " --gpus-per-trial=0"
    weights_files = {
        trial.recipe.pretrained: trial.planned_fingerprint.weights
        for trial in trials
        if isinstance(trial.recipe.pretrained, str)
    }
    return replace(provenance, repeat_command=command, weights_files=weights_files)


def _build_repeat_command_settings(space: Space, settings: Sequence[str], parts: SourceFile | None) -> list[str]:
    """The space may name its parts file in another directory, so `--set parts` always overrides it."""
    portable = [setting for setting in settings if _parse_setting_key(setting) not in (PARTS_KEY, "pretrained")]
    if "pretrained" in space.settings:
        portable.append(f"pretrained={_quote_yaml(space.settings['pretrained'])}")
    return portable + ([f"{PARTS_KEY}={_quote_yaml(parts.name)}"] if parts else [])


def _parse_setting_key(setting: str) -> str:
    return setting.partition("=")[0].strip().lower()


def _quote_yaml(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if re.fullmatch(r"[\w/][\w./-]*", value) else json.dumps(value, ensure_ascii=False)


def _format_command(spaces: Sequence[str], options: Mapping[str, Any]) -> str:
    words = ["python", "-m", "search.run", *spaces]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += (f"{flag}={item}" for item in (value if isinstance(value, list) else [value]))
    # A path may hold surrogate escapes, which JSON in UTF-8 cannot.
    return shlex.join(map(redact_credentials, words)).encode(errors="backslashreplace").decode()
