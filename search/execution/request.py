"""The options of a run, and the request that they resolve to. Validation here needs no device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from mdfe.cli.command_line import resolve_data_path
from mdfe.cli.console import print_message, track_progress
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import SplitData, prepare_cross_dataset_split, prepare_split
from mdfe.errors import InputError
from mdfe.io.locking import get_cache_directory
from mdfe.io.recipe_file import parse_settings
from mdfe.training.sampler import describe_epoch_coverage
from search.space.builtin_spaces import find_spaces
from search.space.designs import expand_design
from search.space.rows import Row
from search.space.schema import Space, load_space
from search.study.provenance import collect_provenance
from search.study.trial import DEMO_DATASET, SplitKey

MIN_GPU_SHARE = 0.01
# Stands for the file of an `InlineSpace`: it gives the default name, and relative paths start in the working directory.
INLINE_SPACE_PATH = Path("study.yaml")


@dataclass(frozen=True)
class InlineSpace:
    """A space that was passed to `run_study` as a dict."""

    text: str


def _parse_path(value: Any) -> Any:
    if value == "":
        raise ValueError("the path is empty")
    return Path(value).expanduser() if isinstance(value, str) else value


type _PathOption = Annotated[Path, BeforeValidator(_parse_path)]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `search.run`, in the order in which the recorded command lists them."""

    space: list[str | InlineSpace]
    data: _PathOption | None = None
    output: _PathOption = Path("runs")
    tracking_uri: str | None = None
    set: list[str] = field(default_factory=list)
    seeds: int | Literal["auto"] | None = None
    keep_results: bool = False
    score_on: list[_PathOption] = field(default_factory=list)
    restore: str | None = None
    dry_run: bool = False
    address: str | None = None
    storage: str | None = None
    gpus_per_trial: float | None = None
    max_concurrent: int | None = None


def parse_options(values: Mapping[str, Any]) -> RunOptions:
    """Convert the JSON `values` of a Python caller, which argparse has not checked."""
    try:
        return TypeAdapter(RunOptions).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"{detail['loc'][0]}={detail['input']!r:.80}: {detail['msg']}") from None


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    spaces: list[tuple[Space, list[Row]]]
    data: Path | None  # None for the demo.
    workspace: Path
    storage: str | None
    tracking_uri: str | None
    address: str | None
    gpus_per_trial: float | None
    max_concurrent: int | None
    score_on: list[str]  # Absolute paths, or `DEMO_DATASET`.
    restore: str | None
    keep_results: bool

    @property
    def is_demo(self) -> bool:
        return self.data is None

    @property
    def cache_directory(self) -> Path:
        return get_cache_directory(self.workspace)

    def load_splits(self) -> dict[SplitKey, SplitData]:
        """Read each split that a space uses, and its counterparts for `--score-on`."""
        dataset = open_dataset(self.data, self.cache_directory)
        for note in dataset.notes:
            print_message(note)
        splits = {}
        for split in dict.fromkeys(SplitKey.from_space(space) for space, _ in self.spaces):
            data = splits[split] = prepare_split(
                dataset, split.name, self.cache_directory, track_progress, validation_fraction=split.validation_fraction
            )
            recipes = [row.recipe for space, rows in self.spaces if SplitKey.from_space(space) == split for row in rows]
            for note in [] if self.is_demo else describe_epoch_coverage(np.bincount(data.labels), recipes):
                print_message(note)
        return splits | self._load_cross_dataset_splits(splits)

    def _load_cross_dataset_splits(self, splits: Mapping[SplitKey, SplitData]) -> dict[SplitKey, SplitData]:
        cross_splits = {}
        paths_by_name: dict[str, str] = {}
        for path in self.score_on:
            keys = [replace(split, evaluation_dataset=path) for split in splits]
            dataset = open_dataset(keys[0].evaluation_path, self.cache_directory)
            if (other_path := paths_by_name.setdefault(dataset.name, path)) != path:
                raise InputError(
                    f"--score-on: {other_path} and {path} are both called '{dataset.name}', which names their columns "
                    "and studies; rename the directory or manifest of one"
                )
            for key in keys:
                cross_splits[key] = prepare_cross_dataset_split(
                    splits[key.training_split], dataset, self.cache_directory, track_progress
                )
        return cross_splits


def create_request(options: RunOptions) -> RunRequest:
    """Validate `options`, resolve their paths and environment defaults, and load their spaces."""
    _validate_options(options)
    settings, data = parse_settings(options.set), resolve_data_path(options.data)
    if data and not data.exists():
        raise InputError(f"--data {data}: no such file or directory")
    score_on = list(dict.fromkeys(map(_resolve_evaluation_dataset, options.score_on)))
    space_arguments = [str(INLINE_SPACE_PATH) if isinstance(item, InlineSpace) else item for item in options.space]
    recorded_options = vars(options) | {"space": space_arguments}
    spaces: dict[str, tuple[Space, list[Row]]] = {}
    for path, content in _list_space_sources(options.space):
        space = load_space(path, settings, options.seeds, content)
        provenance = collect_provenance(space, recorded_options, {"data": data, "score_on": score_on})
        space = replace(space, provenance=provenance)
        if space.name in spaces:
            raise InputError(f"{path}: name: {spaces[space.name][0].path} is also called '{space.name}'; rename one")
        spaces[space.name] = space, expand_design(space, data is None)
        if overridden_keys := sorted(settings.keys() & set(space.varied_keys)):
            print_message(
                f"{space.name} varies {', '.join(overridden_keys)}: --set applies only to rows that do not set it."
            )
    return RunRequest(
        spaces=list(spaces.values()),
        data=data,
        workspace=options.output.resolve(),
        storage=options.storage,
        tracking_uri=options.tracking_uri,
        # `ray job submit` sets RAY_ADDRESS, and a job must use its cluster rather than the head's CPU.
        address=options.address or os.environ.get("RAY_ADDRESS") or None,
        gpus_per_trial=options.gpus_per_trial,
        max_concurrent=options.max_concurrent,
        score_on=score_on,
        restore=options.restore,
        keep_results=options.keep_results,
    )


def _validate_options(options: RunOptions) -> None:
    if not options.space:
        raise InputError("space: give at least one")
    for flag, value in (("--seeds", options.seeds), ("--max-concurrent", options.max_concurrent)):
        if isinstance(value, int) and value < 1:
            raise InputError(f"{flag} {value}: it must be at least 1")
    if options.gpus_per_trial and not MIN_GPU_SHARE <= options.gpus_per_trial <= 1:
        raise InputError(
            f"--gpus-per-trial {options.gpus_per_trial:g}: a trial uses one GPU (1), a fraction of one "
            f"(from {MIN_GPU_SHARE}), or the CPU (0)"
        )
    if "runtime_resources" in options.output.resolve().parts:
        raise InputError("--output: Ray deletes a job's working directory with the results; give an absolute path")


def _resolve_evaluation_dataset(path: Path) -> str:
    if path.exists():
        return str(path.resolve())
    if str(path) != DEMO_DATASET:
        raise InputError(f"--score-on {path}: no such file or directory")
    return DEMO_DATASET


def _list_space_sources(arguments: Sequence[str | InlineSpace]) -> list[tuple[Path, bytes | None]]:
    """Return the path of each distinct space, with its content if it has no file."""
    sources: dict[object, tuple[Path, bytes | None]] = {}
    for argument in arguments:
        if isinstance(argument, InlineSpace):
            sources[argument] = INLINE_SPACE_PATH, argument.text.encode(errors="backslashreplace")
        else:
            sources |= {path.resolve(): (path, None) for path in find_spaces(argument)}
    return list(sources.values())
