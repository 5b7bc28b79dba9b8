"""Proposals from Optuna's samplers.

Each batch is asked of a new in-memory study with a seed that the caller derives from the search log. Rejected
proposals therefore leave no trace, and a resumed search gets the same proposals.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.samplers import BaseSampler, GPSampler, QMCSampler, RandomSampler, TPESampler

from search.schedulers.bayesian.search_space_transform import SearchSpaceTransform

STARTUP_TRIAL_COUNT = 5  # With fewer observations, the model-based samplers propose at random.
SEQUENCE_BLOCK_SIZE = 64


def get_sequence_points(
    transform: SearchSpaceTransform, sampler_name: str, seed: int, start: int, count: int
) -> np.ndarray:
    """Return `count` points from index `start` of the endless sequence of the sampler `qmc` or `random`."""
    first_block, offset = divmod(start, SEQUENCE_BLOCK_SIZE)
    block_indices = range(first_block, (start + count - 1) // SEQUENCE_BLOCK_SIZE + 1)
    blocks = [_sample_block(transform, sampler_name, (seed, index)) for index in block_indices]
    return np.concatenate(blocks)[offset : offset + count]


def propose_points(
    transform: SearchSpaceTransform,
    sampler_name: str,
    seeds: tuple[int, ...],
    points: np.ndarray,
    objectives: np.ndarray,
    count: int,
) -> np.ndarray:
    """Return `count` points from the sampler `tpe` or `gp`, given `objectives` [points, objectives] to maximise."""
    with silence_optuna():
        sampler = _create_sampler(transform, sampler_name, seeds)
        study = optuna.create_study(directions=["maximize"] * objectives.shape[1], sampler=sampler)
        # GPSampler models only the parameters that all trials have, whereas TPE models each branch separately.
        for point, values in zip(points.tolist(), objectives.tolist(), strict=True):
            study.add_trial(_create_trial(transform, point, values, include_inactive=sampler_name == "gp"))
        return _ask_points(transform, study, count)


@functools.lru_cache(maxsize=256)
def _sample_block(transform: SearchSpaceTransform, sampler_name: str, seeds: tuple[int, ...]) -> np.ndarray:
    """Each block has its own seed, so that any part of the sequence is available in constant time."""
    with silence_optuna():
        study = optuna.create_study(sampler=_create_sampler(transform, sampler_name, seeds))
        # QMCSampler reads the search space from the study's first trial.
        study.add_trial(_create_trial(transform, [0.5] * transform.dimension_count, [0.0], include_inactive=True))
        return _ask_points(transform, study, SEQUENCE_BLOCK_SIZE)


def _create_sampler(transform: SearchSpaceTransform, name: str, seeds: tuple[int, ...]) -> BaseSampler:
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    if name == "tpe":
        is_conditional = any(parameter.condition for parameter in transform.parameters.values())
        return TPESampler(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT, multivariate=True, group=is_conditional)
    if name == "gp":
        return GPSampler(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT)
    return QMCSampler(seed=seed, scramble=True) if name == "qmc" else RandomSampler(seed=seed)


def _create_trial(
    transform: SearchSpaceTransform, point: Sequence[float], values: list[float], *, include_inactive: bool
) -> optuna.trial.FrozenTrial:
    params = transform.decode_point(point, include_inactive=include_inactive)
    distributions = {name: transform.parameters[name].distribution for name in params}
    return optuna.trial.create_trial(params=params, distributions=distributions, values=values)


def _ask_points(transform: SearchSpaceTransform, study: optuna.Study, count: int) -> np.ndarray:
    distributions = {name: parameter.distribution for name, parameter in transform.parameters.items()}
    return np.array([transform.encode_params(study.ask(distributions).params) for _ in range(count)])


@contextlib.contextmanager
def silence_optuna() -> Iterator[None]:
    """Suppress Optuna's progress log and its warnings about experimental arguments, which users cannot act on."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
