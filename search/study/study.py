"""A study: a space on a dataset and a device, with the scheduler that selects its trials."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING

from mdfe.cli.formatting import describe_duplicate_images
from mdfe.datasets.split_data import SplitData
from mdfe.datasets.splits import describe_missing_cameras
from mdfe.datasets.training_hashes import TrainingImageHashes
from mdfe.device.hardware import Hardware
from mdfe.fingerprint.digests import hash_values
from mdfe.recipe import Recipe
from reports.schema import StudyRecord
from search.space.rows import Row
from search.space.schema import Space
from search.study.trial import SplitKey, Trial
from search.study.trial_factory import TrialFactory

if TYPE_CHECKING:
    from search.schedulers.base import Scheduler
    from search.storage.search_log import SearchLog


@dataclass(eq=False)
class Study:
    space: Space
    split: SplitKey
    data: SplitData
    trial_factory: TrialFactory
    scheduler: Scheduler
    source: Study | None = None  # With `--score-on`, the study whose trials this one evaluates on another dataset.
    search_log: SearchLog | None = None  # Of an open search.
    # The training images of each `pretrained` file, by the file's hash.
    inherited_images: dict[str, TrainingImageHashes] = field(default_factory=dict)

    @property
    def hardware(self) -> Hardware:
        return self.trial_factory.hardware

    @property
    def reference(self) -> Row:
        return self.scheduler.context.rows[0]

    @property
    def trials(self) -> list[Trial]:
        return self.scheduler.trials

    @property
    def is_complete(self) -> bool:
        return self.scheduler.is_complete

    @cached_property
    def population_hash(self) -> str:
        return hash_values(sorted({entry.identity for entry in self.data.dataset.train}))

    def create_record(self) -> StudyRecord:
        from search.study.record_builder import build_study_record

        return build_study_record(self)

    def list_all_recipes(self) -> list[Recipe]:
        """Return the recipes that the run may train, and those of the trials whose results are stored."""
        return [*self.scheduler.list_required_recipes(), *(trial.recipe for trial in self.trials)]

    def list_caveats(self) -> list[str]:
        """Return the notes that a reader of the report needs."""
        notes = []
        if changes := self.trial_factory.list_edits_declared_harmless(self.trials):
            notes.append(
                "Some results were trained by earlier code, and kept because these edits were declared harmless with "
                f"--keep-results: {', '.join(changes)}."
            )
        notes += self._list_unchecked_leakage_caveats()
        notes += describe_missing_cameras(self.data.dataset, self.space.split)
        return notes + ([describe_duplicate_images(self.data.duplicate_count)] if self.data.duplicate_count else [])

    def _list_unchecked_leakage_caveats(self) -> list[str]:
        unchecked_hashes = {name for name, hashes in self.inherited_images.items() if not hashes.is_complete}
        recipes = [trial.recipe for trial in self.trials if trial.fingerprint.weights in unchecked_hashes]
        sources = {(PurePath(str(recipe.pretrained)).name, recipe.pretrained_on) for recipe in recipes}
        recipes = [trial.recipe for trial in self.trials if trial.recipe.has_plugin_weights]
        sources |= {(f"the weights that {recipe.backbone} loads", recipe.pretrained_on) for recipe in recipes}
        return [
            f"The training images of {name} are not known, so a leak into the scored images cannot be ruled out."
            + (f" Its training datasets were stated as: {statement}." if statement else "")
            for name, statement in sorted(sources)
        ]
