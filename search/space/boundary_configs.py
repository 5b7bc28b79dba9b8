"""A few rows of an open search that together cover every choice, both bounds of every range, and all weights files."""

import contextlib
import itertools

from mdfe.errors import InputError
from search.space.designs import iterate_dimension_changes
from search.space.distributions import list_recipe_keys
from search.space.rows import Changes, Row, create_row
from search.space.schema import Space

MAX_ATTEMPTS = 200  # Combinations of the other keys that are tried for one value.
# Each value of these is paired with each backbone: the pair selects the initial weights, or may be refused.
BACKBONE_DEPENDENT_KEYS = ("pretrained", "pooling", "last_stride", "image_size", "attention", "drop_path")


def list_boundary_rows(space: Space, demo: bool) -> list[Row]:
    """Raise `InputError` for a value that no recipe of the space can have."""
    variants = {key: list(iterate_dimension_changes(key, dimension)) for key, dimension in space.vary.items()}

    def find_valid_row(fixed_variants: dict[str, Changes]) -> Row | None:
        candidates = variants | {key: [changes] for key, changes in fixed_variants.items()}
        for combination in itertools.islice(itertools.product(*candidates.values()), MAX_ATTEMPTS):
            with contextlib.suppress(InputError):
                return create_row(space, {key: value for part in combination for key, value in part.items()}, demo)
        return None

    rows: list[Row] = []
    for key, key_variants in variants.items():
        # Within a conditional choice, a combination may be invalid as long as each value occurs in a valid one.
        covered_values: set[tuple[str, object]] = set()
        invalid_variants = []
        for changes in key_variants:
            if row := find_valid_row({key: changes}):
                rows.append(row)
                covered_values.update(changes.items())
            else:
                invalid_variants.append(changes)
        rows += (create_row(space, changes, demo) for changes in invalid_variants if changes.items() - covered_values)
    owners = {recipe_key: key for key in space.vary for recipe_key in list_recipe_keys({key: space.vary[key]})}
    if backbone_key := owners.get("backbone"):
        for key in sorted({owners[key] for key in BACKBONE_DEPENDENT_KEYS if key in owners} - {backbone_key}):
            pairs = itertools.product(variants[key], variants[backbone_key])
            rows += filter(None, (find_valid_row({key: changes, backbone_key: other}) for changes, other in pairs))
    return rows
