"""A space's recipes as the candidates of a Bayesian search."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mdfe.errors import InputError, prefix_errors
from mdfe.recipe import RECIPE_DEFAULTS
from mdfe.training.checkpoint import CheckpointType
from search.schedulers.base import SchedulerContext
from search.schedulers.bayesian.candidates import Candidate
from search.schedulers.bayesian.search_space_transform import Choice, SearchSpaceTransform
from search.schedulers.constraints import describe_violation
from search.space.distributions import Choices, contains_value, is_range
from search.space.parameters import Parameter, Params, decode_parameters, list_parameters
from search.space.rows import Row, contains_row, create_row, encode_row_as_params, find_row
from search.study.trial import Trial

# Recipes that differ only in these keys share their first epochs.
LATE_SCHEDULE_KEYS = ("milestones", "epochs", "lr_decay", "schedule")


class RecipePool:
    """The `CandidatePool` of a space. A candidate's `id` is its row's `training_identity`."""

    def __init__(self, context: SchedulerContext) -> None:
        self._context, self._space = context, context.space
        self.transform = SearchSpaceTransform(list_parameters(self._space.vary))
        self.varies_schedule = any(key in LATE_SCHEDULE_KEYS for key in self._space.varied_keys)
        self.trials: dict[Hashable, Trial] = {}  # The search's own, by candidate id.
        self.scores_by_state: dict[str, float] = {}
        self._proposed_trials: dict[Hashable, Trial] = {}  # Those of the current decision.
        self._enqueued_trials: dict[Hashable, Trial] = {}

    def create_candidate(self, trial: Trial) -> Candidate:
        row, recipe, cost_name = trial.row, trial.recipe, self._space.cost_objective
        params = encode_row_as_params(self._space, row)
        return Candidate(
            id=row.training_identity,
            point=self.transform.encode_params(self._fill_missing_params(row, params)),
            epochs=recipe.epochs,
            decays=recipe.decay_epochs,
            warmup_epochs=recipe.warmup_epochs,
            choices=self._select_effective_choices(row, params),
            inference_cost=getattr(self._context.get_cost(recipe), cost_name) if cost_name else 0,
        )

    def create_enqueued_candidates(self) -> list[Candidate]:
        """A parameter that an entry of `enqueue` omits has the reference's value, or else that of its centre."""
        context, candidates = self._context, []
        for number, params in enumerate(self._space.enqueue, 1):
            with prefix_errors(f"enqueue, entry {number}: "):
                row = self._create_row(self._override_params(context.rows[0], params))
                if violation := describe_violation(context, row):
                    raise InputError(violation)
                trial = context.create_trial(row, self._space.seeds[0])
            candidates.append(self.create_candidate(self._enqueued_trials.setdefault(row.training_identity, trial)))
        return candidates

    def allows_row(self, row: Row) -> bool:
        return contains_row(self._space, row) and not describe_violation(self._context, row)

    def get_trial(self, candidate: Candidate) -> Trial:
        return ChainMap(self.trials, self._enqueued_trials, self._proposed_trials)[candidate.id]

    def list_distinct_rows(self, points: np.ndarray) -> list[Row]:
        """Return the valid rows at `points`, whether or not they meet the constraints."""
        rows = self._iterate_valid_rows(map(self.transform.decode_point, points.tolist()))
        return list({row.training_identity: row for row in rows}.values())

    def clear_proposals(self) -> None:
        self._proposed_trials.clear()

    def rebuild_row(self, recipe_values: Mapping[str, Any]) -> Row:
        """Return the row whose varied keys have `recipe_values`, even if those are outside the space."""
        changes = {key: recipe_values[key] for key in self._space.varied_keys if key in recipe_values}
        is_demo = self._context.is_demo
        return find_row(self._space, recipe_values, is_demo) or create_row(self._space, changes, is_demo)

    def find_nearest_params(self, row: Row) -> Params:
        """Return the row's params or, for a reference outside the space, the nearest. A choice without one is None."""
        return self._fill_missing_params(row, encode_row_as_params(self._space, row))

    def find_candidates(self, points: np.ndarray) -> list[Candidate]:
        return self._create_new_candidates(map(self.transform.decode_point, points.tolist()))

    def list_schedule_variants(self, candidate: Candidate) -> list[Candidate]:
        parameters, params = self.transform.parameters, self._override_params(self.get_trial(candidate).row, {})
        # Changing a parent would activate parameters that have no value.
        parent_names = {parameter.condition[0] for parameter in parameters.values() if parameter.condition}
        names = [name for name in params if parameters[name].key in LATE_SCHEDULE_KEYS and name not in parent_names]
        variants = (params | {name: param} for name in names for param in self.transform.list_axis_params(name))
        return self._create_new_candidates(variants)

    def get_stored_prefix(self, candidate: Candidate) -> tuple[int, dict[int, float]]:
        state_keys, checkpoints = self.get_trial(candidate).state_keys, self._context.plan.checkpoints
        # Periodic resume checkpoints depend on timing, and no decision may depend on that.
        stored_epochs = (
            epoch
            for epoch in range(len(state_keys) - 1, 0, -1)
            if checkpoints.get(state_keys[epoch], CheckpointType.RESUME) != CheckpointType.RESUME
        )
        last_epoch, scores = next(stored_epochs, 0), self.scores_by_state
        return last_epoch, {
            epoch: scores[key] for epoch, key in enumerate(state_keys[: last_epoch + 1]) if key in scores
        }

    def has_common_prefix(self, first: Candidate, second: Candidate, epoch: int) -> bool:
        return self.get_trial(first).state_keys[epoch] in self.get_trial(second).state_keys[epoch : epoch + 1]

    def _create_row(self, params: Params) -> Row:
        return create_row(self._space, decode_parameters(self._space.vary, params), self._context.is_demo)

    def _iterate_valid_rows(self, proposals: Iterable[Params]) -> Iterator[Row]:
        for params in proposals:
            with contextlib.suppress(InputError):
                yield self._create_row(params)

    def _create_new_candidates(self, proposals: Iterable[Params]) -> list[Candidate]:
        """Skip the proposals that are invalid, that break a constraint, or that the search has started."""
        candidates: dict[Hashable, Candidate] = {}
        distinct_proposals = {tuple(params.items()): params for params in proposals}.values()
        for row in self._iterate_valid_rows(distinct_proposals):
            identity = row.training_identity
            with contextlib.suppress(InputError):
                if identity not in self.trials and identity not in candidates and self.allows_row(row):
                    if identity not in self._proposed_trials:
                        self._proposed_trials[identity] = self._context.create_trial(row, self._space.seeds[0])
                    candidates[identity] = self.create_candidate(self._proposed_trials[identity])
        return list(candidates.values())

    def _fill_missing_params(self, row: Row, params: Params) -> Params:
        parameters = self.transform.parameters
        return {
            name: _find_nearest_param_in_space(parameters[name], row) if param is None else param
            for name, param in params.items()
        }

    def _override_params(self, row: Row, overrides: Params) -> Params:
        """Return the params inside the space that are nearest to the row's, with `overrides`."""
        transform, params = self.transform, self.find_nearest_params(row) | overrides
        # Decoding rounds numbers, which would make it another training from the first epoch.
        return transform.decode_point(transform.encode_params(params)) | {
            name: param
            for name, param in params.items()
            if is_range(dimension := transform.parameters[name].dimension) and contains_value(dimension, param)
        }

    def _select_effective_choices(self, row: Row, params: Params) -> frozenset[Choice]:
        """A choice has no effect if its part is unused, as `r` is with `attention: none`."""
        choices = [choice for choice in self.transform.choices if choice in params.items()]
        if not choices:
            return frozenset()
        effective_values = row.recipe.get_effective_values()
        # Values that are off or at their default may be absent from `effective_values` although they take effect.
        unused_keys = {
            key
            for key, value in row.recipe.to_dict().items()
            if key not in effective_values and value and value != RECIPE_DEFAULTS.get(key) and value != "none"
        }
        return frozenset(choice for choice in choices if self.transform.parameters[choice[0]].key not in unused_keys)


def _find_nearest_param_in_space(parameter: Parameter, row: Row) -> Any:
    dimension, value = parameter.dimension, row.recipe.to_dict().get(parameter.key)
    if isinstance(dimension, Choices) and not dimension.is_numeric:
        return None
    if parameter.milestone_index is not None or not isinstance(value, int | float | tuple):
        value = math.inf  # Encode a missing milestone as the upper bound.
    elif isinstance(value, tuple):
        value = math.sqrt(math.prod(value))  # Encode a non-square image size by its geometric mean.
    if isinstance(dimension, Choices):
        return min(dimension.values, key=lambda label: abs(dimension.values[label] - value))
    return min(value, dimension.high)
