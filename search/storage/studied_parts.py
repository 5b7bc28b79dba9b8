"""Exporting the parts source that a study trained, even if the user's file was edited or deleted."""

from dataclasses import replace
from pathlib import Path

from mdfe.components.plugins import PartsFile
from mdfe.errors import InputError
from mdfe.fingerprint.parts_hash import create_parts_record, get_plugin_network_parts
from mdfe.recipe import Recipe
from mdfe.training.checkpoint_store import resolve_store_location
from reports.schema import RowRecord, StudyRecord, TrialRecord
from search.storage.result_store import ResultStore


def get_parts_file_used_by_study(study: StudyRecord, row: RowRecord, workspace: Path, storage: str | None) -> PartsFile:
    """Return the file that the study's last run read. `row.export` must name a parts file.

    A record without provenance has only its path, so that file is checked against the stored results' network hash.
    """
    if study.provenance and (recorded := study.provenance.parts):
        return PartsFile(recorded.name, recorded.text)
    file, store = PartsFile.read(Path(row.export["parts"])), ResultStore(resolve_store_location(workspace, storage))
    result = next(filter(None, (store.get_result(trial.key) for trial in row.trials)), None)
    if result is None:
        raise InputError(
            f"{store.location} has no result of '{row.name}' to check {file.path} against; pass the --storage that "
            f"{study.name} used, or run its command again, which records the file"
        )
    Recipe(**result.recipe).bind_parts_file(file)
    return file


def resolve_export_recipe_and_parts_file(
    recipe: Recipe, study: StudyRecord, trial: TrialRecord, store: ResultStore
) -> tuple[Recipe, PartsFile | None]:
    """Return a stored result's recipe for its model file, and the parts source that trained it, if that is known.

    After --keep-results, the file that trained the trial and the study's current one differ. The model accepts both.
    """
    record = recipe.parts_record
    if not (record and record.uses):
        return recipe, None
    current = study.provenance and study.provenance.parts
    sources = [trial.parts_key and store.get_parts_source(trial.parts_key), current and current.text]
    files = [PartsFile(record.name, source) for source in sources if source]
    # The hash depends on the file and on the names of the parts, which a recorded recipe has too.
    hashes = {create_parts_record(file, get_plugin_network_parts(recipe.selected_parts)).hash for file in files} - {
        record.hash
    }
    record = replace(record, equivalent_hashes=tuple(sorted(hashes)))
    return Recipe(**recipe.to_dict() | {"parts": record}), next(iter(files), None)
