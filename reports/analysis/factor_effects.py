"""Main effects and interactions of a grid's factors, and groups of rows that differ in one key."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from reports.analysis.confidence_intervals import (
    Contrasts,
    ContrastWeights,
    Difference,
    ScoreTable,
    SimultaneousIntervals,
)
from reports.schema import RowRecord, format_conditional_key_name

RowPairs = list[tuple[int, int]]  # Indices of rows that differ in one key: (a row with a level, its baseline row).
NO_BUNDLE_CHOICE = "(base values)"


class DesignPoint(Protocol):
    """The fields of `RowRecord` that locate a row in the grid."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def export(self) -> Mapping[str, Any]: ...

    @property
    def conditions(self) -> Mapping[str, str]: ...


def map_factor_names_to_keys(row: DesignPoint) -> dict[str, str]:
    """Return the keys of `row.settings` by factor name. A conditional key is a separate factor under each choice."""
    return {
        format_conditional_key_name(key, parent, row.settings[parent])
        if (parent := row.conditions.get(key))
        else key: key
        for key in row.settings
    }


def get_factor_levels(row: DesignPoint) -> dict[str, Any]:
    """Return `row.settings` by factor name."""
    return {name: row.settings[key] for name, key in map_factor_names_to_keys(row).items()}


def _get_recipe_value(row: DesignPoint, key: str) -> Any:
    """Return the row's recipe value of `key`; for the name of a bundle, the label of the row's choice."""
    return row.export.get(key, row.settings.get(key))


@dataclass(frozen=True)
class Effect:
    """The mean difference between one level of a factor and its baseline."""

    value: Any
    pair_count: int
    difference: Difference


@dataclass(frozen=True)
class Factor:
    key: str
    baseline: Any
    effects: list[Effect]
    interacts_with: list[str]

    @property
    def is_averaged(self) -> bool:
        """Whether an effect averages several pairs of rows, and so adds to the comparisons of single rows."""
        return any(effect.pair_count > 1 for effect in self.effects)


class FactorialDesign:
    """The contrasts that the rows of a grid define. It holds no scores, so it can be reused across score tables."""

    def __init__(self, rows: Sequence[DesignPoint], reference: DesignPoint) -> None:
        # A bundle is active in every row. A reference that has none of its choices must not match all of them.
        bundle_keys = [key for row in rows for key in row.settings if key not in row.export]
        self._settings = [dict.fromkeys(bundle_keys, NO_BUNDLE_CHOICE) | get_factor_levels(row) for row in rows]
        self._baselines: dict[str, Any] = {}
        self._pairs: dict[str, dict[Any, RowPairs]] = {}
        recipe_keys = {name: key for row in rows for name, key in map_factor_names_to_keys(row).items()}
        for key, recipe_key in recipe_keys.items():
            active_rows = [
                (row, levels[key]) for row, levels in zip(rows, self._settings, strict=True) if key in levels
            ]
            reference_value = _get_recipe_value(reference, recipe_key)
            reference_level = [x for row, x in active_rows if _get_recipe_value(row, recipe_key) == reference_value]
            other_level = [level for _, level in active_rows if level not in reference_level[:1]]
            # The baseline is the reference's level, unless that is off the grid and therefore pairs with fewer rows.
            candidates = {
                level: self._find_row_pairs_by_level(key, level) for level in (*reference_level[:1], *other_level[:1])
            }
            baseline, pairs_by_level = max(candidates.items(), key=lambda item: _count_paired_rows(item[1]))
            if pairs_by_level:
                self._baselines[key], self._pairs[key] = baseline, pairs_by_level
        # All effects form one family, and a factor's fraction of alpha is its fraction of the effects.
        effect_count = sum(map(len, self._pairs.values()))
        self.contrasts = {
            key: (
                Contrasts(len(rows), [_create_mean_difference_contrast(pairs) for pairs in pairs_by_level.values()]),
                len(pairs_by_level) / effect_count,
            )
            for key, pairs_by_level in self._pairs.items()
        }
        self._interactions = {
            keys: Contrasts(len(rows), contrasts)
            for keys in itertools.combinations(self._pairs, 2)
            if (contrasts := list(self._generate_interaction_contrasts(*keys)))
        }

    def _find_row_pairs_by_level(self, key: str, baseline: Any) -> dict[Any, RowPairs]:
        """Return the pairs per level. A key that is inactive in a row (`r` without attention) matches any value."""
        indices_by_keys: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, settings in enumerate(self._settings):
            if key in settings:
                indices_by_keys[tuple(settings)].append(index)
        pairs: RowPairs = []
        for (keys, indices), (baseline_keys, baseline_indices) in itertools.product(indices_by_keys.items(), repeat=2):
            shared_keys = [other_key for other_key in keys if other_key in baseline_keys and other_key != key]
            matches = defaultdict(list)
            for index in baseline_indices:
                if self._settings[index][key] == baseline:
                    matches[self._get_row_setting_values(index, shared_keys)].append(index)
            pairs += [
                (i, match) for i in indices for match in matches.get(self._get_row_setting_values(i, shared_keys), ())
            ]
        pairs_by_level: dict[Any, RowPairs] = defaultdict(list)
        for pair in sorted(pairs):
            if (level := self._settings[pair[0]][key]) != baseline:
                pairs_by_level[level].append(pair)
        return pairs_by_level

    def _get_row_setting_values(self, row_index: int, keys: list[str]) -> tuple[Any, ...]:
        return tuple(self._settings[row_index][key] for key in keys)

    def _generate_interaction_contrasts(self, key: str, other_key: str) -> Iterator[ContrastWeights]:
        """Yield each effect of `key` at one level of `other_key`, minus the same effect at the remaining levels."""
        for pairs in self._pairs[key].values():
            pairs_by_level: dict[Any, RowPairs] = defaultdict(list)
            for pair in pairs:
                if all(other_key in self._settings[index] for index in pair):
                    pairs_by_level[self._settings[pair[0]][other_key]].append(pair)
            levels = list(pairs_by_level)
            # With two levels, the two contrasts differ only in sign.
            for level in levels if len(levels) > 2 else levels[1:]:
                reversed_pairs = [(b, a) for other in levels if other != level for a, b in pairs_by_level[other]]
                yield [
                    *_create_mean_difference_contrast(pairs_by_level[level]),
                    *_create_mean_difference_contrast(reversed_pairs),
                ]

    def estimate_effects(self, score_table: ScoreTable) -> dict[str, SimultaneousIntervals]:
        return {
            key: score_table.estimate_contrasts(contrasts, alpha_fraction)
            for key, (contrasts, alpha_fraction) in self.contrasts.items()
        }

    def find_interactions(self, score_table: ScoreTable) -> list[tuple[str, str]]:
        """Return the key pairs with a significant interaction. There is no common control, so Bonferroni applies."""
        count = sum(contrasts.count for contrasts in self._interactions.values())
        return [
            keys
            for keys, contrasts in self._interactions.items()
            if score_table.estimate_contrasts(contrasts, 1 / count, has_common_control=False).is_significant().any()
        ]

    def summarize_factors(self, score_table: ScoreTable) -> list[Factor]:
        interactions, factors = self.find_interactions(score_table), []
        for key, intervals in self.estimate_effects(score_table).items():
            estimates = zip(self._pairs[key].items(), intervals.to_differences(), strict=True)
            effects = [Effect(level, len(pairs), difference) for (level, pairs), difference in estimates]
            interacting_keys = [other for keys in interactions if key in keys for other in keys if other != key]
            factors.append(Factor(key, self._baselines[key], effects, interacting_keys))
        return factors


def _create_mean_difference_contrast(pairs: RowPairs) -> ContrastWeights:
    return [(index, sign / len(pairs)) for pair in pairs for index, sign in zip(pair, (1, -1), strict=True)]


def _count_paired_rows(pairs_by_level: dict[Any, RowPairs]) -> int:
    return len({index for pairs in pairs_by_level.values() for pair in pairs for index in pair})


def group_rows_differing_only_in_key(
    rows: Sequence[RowRecord], key: str, fixed_values: Mapping[str, Mapping[str, Any]]
) -> list[list[int]]:
    """Return groups of indices into `rows`, each with at most one row per value of `key`.

    A key that has no effect on a row, such as `r` on a block without that parameter, matches any value. Such a row can
    be in several groups. `fixed_values` has, for each choice of `key`, the values that it sets, which belong to it.
    """
    other_values = [_get_values_of_other_keys(row, key, fixed_values) for row in rows]
    common_keys = [name for name in other_values[0] if all(name in values for values in other_values)] if rows else []
    partitions: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, values in enumerate(other_values):
        partitions[repr([values[name] for name in common_keys])][rows[index].settings[key]].append(index)
    return [
        group
        for partition in partitions.values()
        for group in _group_rows_matching_on_other_keys([*partition.values()], other_values)
    ]


def _get_values_of_other_keys(
    row: RowRecord, key: str, fixed_values: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Return the row's values except `key`. Unvaried part options are omitted: their defaults depend on the part."""
    names = [name for name in row.recipe if "." not in name] + [*row.settings]
    own_keys = {key, *fixed_values.get(row.settings[key], ())}
    return {name: row.export[name] for name in names if name not in own_keys and name in row.export}


def _group_rows_matching_on_other_keys(
    indices_by_level: list[list[int]], other_values: list[dict[str, Any]]
) -> list[list[int]]:
    """Extend each ungrouped row with the first matching row of every other level."""
    groups: list[list[int]] = []
    grouped: set[int] = set()
    for level_indices in indices_by_level:
        for first_index in level_indices:
            if first_index in grouped:
                continue
            group, required = [first_index], dict(other_values[first_index])
            for candidates in (indices for indices in indices_by_level if indices is not level_indices):
                for index in candidates:
                    if all(required.get(name, value) == value for name, value in other_values[index].items()):
                        group.append(index)
                        required |= other_values[index]
                        break
            grouped.update(group)
            groups.append(group)
    return groups
