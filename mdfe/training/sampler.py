"""Batches of P identities with K images each (Hermans et al., 2017), and the fraction of images that an epoch has."""

import bisect
from collections import deque
from collections.abc import Iterable

import numpy as np

from mdfe.recipe import Recipe

MINIMUM_COVERAGE = 0.9


class IdentitySampler:
    def __init__(self, labels: np.ndarray, batch_size: int, instances: int) -> None:
        self.indices_by_identity = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        self.identities_per_batch, self.instances = batch_size // instances, instances
        if (identity_count := len(self.indices_by_identity)) < self.identities_per_batch:
            raise ValueError(f"a batch needs {self.identities_per_batch} identities, but there are {identity_count}")

    def sample_epoch(self, generator: np.random.Generator, step_count: int = 0) -> np.ndarray:
        """Return image indices [steps, P·K]: `step_count` batches, or for 0 about one pass over the images."""
        batches = self._sample_batches_for_one_pass(generator)
        while len(batches) < step_count:
            batches = np.concatenate([batches, self._sample_batches_for_one_pass(generator)])
        return batches[: step_count or None]

    def _sample_batches_for_one_pass(self, generator: np.random.Generator) -> np.ndarray:
        """Split each identity's images into groups of K, and fill each batch with groups of distinct identities."""
        groups, group_identities, sort_keys = [], [], []
        for identity, indices in enumerate(self.indices_by_identity):
            group_count = max(1, len(indices) // self.instances)
            # An identity with fewer than K images repeats them.
            groups.append(np.resize(generator.permutation(indices), (group_count, self.instances)))
            group_identities += [identity] * group_count
            # Stratified keys spread each identity over the epoch, so that the largest ones do not remain at its end.
            sort_keys.append((np.arange(group_count) + generator.random(group_count)) / group_count)

        batches = []
        queues: dict[int, deque[int]] = {}  # Indices of unassigned groups, by identity.
        for group_index in np.argsort(np.concatenate(sort_keys)).tolist():
            queues.setdefault(group_identities[group_index], deque()).append(group_index)
            if len(queues) == self.identities_per_batch:
                batches.append([queue.popleft() for queue in queues.values()])
                queues = {identity: queue for identity, queue in queues.items() if queue}
        return np.concatenate(groups)[generator.permutation(np.array(batches))].reshape(len(batches), -1)


def estimate_images_per_epoch(image_counts: np.ndarray, batch_size: int, instances: int, step_count: int = 0) -> int:
    """Return about how many distinct images an `IdentitySampler` epoch has. `image_counts` is per identity."""
    group_counts, batch_identities = np.maximum(1, image_counts // instances), batch_size // instances

    def has_too_few_groups(batch_count: int) -> bool:
        """An identity gives at most one group of `instances` images to each batch."""
        return np.minimum(group_counts, batch_count).sum() < batch_count * batch_identities

    batch_count = bisect.bisect_left(range(1, group_counts.sum() + 1), True, key=has_too_few_groups)
    eligible_groups = np.minimum(group_counts, batch_count)
    drawn_fraction = batch_count * batch_identities / eligible_groups.sum()
    probabilities = drawn_fraction * np.minimum(1, eligible_groups * instances / image_counts)  # Per image and pass.
    pass_count, remainder = divmod((step_count or batch_count) / batch_count, 1)
    return round((image_counts * (1 - (1 - probabilities) ** pass_count * (1 - remainder * probabilities))).sum())


def describe_epoch_coverage(image_counts: np.ndarray, recipes: Iterable[Recipe]) -> list[str]:
    """Return a note for each sampler setting whose epoch holds under MINIMUM_COVERAGE of the images."""
    recipes = [recipe for recipe in recipes if not recipe.has_plugin_sampler]
    settings = dict.fromkeys((recipe.batch_size, recipe.instances, recipe.steps_per_epoch) for recipe in recipes)
    notes, total_count = [], image_counts.sum()
    for batch_size, instances, step_count in settings:
        if len(image_counts) < batch_size // instances:
            continue  # Refused by `SplitData.require_enough_identities`.
        image_count = estimate_images_per_epoch(image_counts, batch_size, instances, step_count)
        if image_count < MINIMUM_COVERAGE * total_count:
            cause = (
                f"steps_per_epoch is {step_count} and batch_size {batch_size}"
                if step_count
                else f"a batch takes {instances} images (instances) from each of {batch_size // instances} identities"
            )
            notes.append(
                f"An epoch holds about {image_count:,} of the {total_count:,} training images "
                f"({image_count / total_count:.0%}), as {cause}. Each epoch draws its images anew."
            )
    return notes
