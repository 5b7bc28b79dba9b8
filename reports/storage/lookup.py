"""Finding a study by name: in the store, and else in MLflow, which has a copy of each record."""

import functools
from collections.abc import Sequence
from pathlib import Path

from mdfe.cli.command_line import resolve_tracking_uri
from mdfe.errors import InputError, format_suggestion
from mdfe.io.storage import open_storage
from mdfe.training.checkpoint_store import resolve_store_location
from reports.storage.legacy_records import list_workspace_studies
from reports.storage.study_records import StoredStudy, list_study_directories, open_workspace_storage
from reports.storage.workspace import (
    add_workspace_id_to_title,
    can_write_database,
    hash_tracking_uri,
    read_workspace_id,
)

_SAME_RUN_SECONDS = 30  # One run writes the records of all its studies within this time.


class StudyLookup:
    """The studies that a command's `--output`, `--storage` and `--tracking-uri` give access to."""

    def __init__(self, workspace: Path, storage: str | None = None, tracking_uri: str | None = None) -> None:
        self._workspace, self._storage, self._tracking_uri = workspace, storage, tracking_uri
        self._server = hash_tracking_uri(resolve_tracking_uri(tracking_uri), workspace)
        self._workspace_id = read_workspace_id(workspace)
        self.own_studies = list_workspace_studies(workspace)

    def find_study(self, name: str) -> StoredStudy:
        """Return the study with that title or experiment name. A bare study name means the one that ran last."""
        candidates = [study for study in self.own_studies if not self._server or self._is_logged_to_server(study)]
        if study := _select_study_by_name(name, candidates, accept_titles=not self._server):
            return study
        if not self._server and (study := self._select_study_of_any_workspace(name, self._shared_storage_studies)):
            return study
        copies = self._list_mlflow_record_copies()
        if study := self._select_study_of_any_workspace(name, copies):
            return self._resolve_copy_to_workspace_study(study)
        if study := _select_study_by_name(name, self.own_studies):
            return study
        if study := self._select_study_of_any_workspace(name, self._shared_storage_studies):
            return study
        names = sorted({study.entry.name for study in (*self.own_studies, *self._shared_storage_studies, *copies)})
        if not names:
            raise self._create_no_studies_error()
        raise InputError(
            f"there is no study '{name}' in {self._format_searched_locations()}; {format_suggestion(name, names)}"
        )

    def find_unambiguous_study(self, name: str) -> StoredStudy:
        """Like `find_study`, but refuse a bare name that several of the workspace's studies have."""
        study = self.find_study(name)
        namesakes = _filter_by_study_name(name, self.own_studies or self._shared_storage_studies)
        if len(namesakes) > 1 and name not in (study.name, study.entry.title, study.alias):
            raise InputError(f"there are {len(namesakes)} studies '{name}'; name one of {_format_names(namesakes)}")
        return study

    def list_studies(self) -> list[StoredStudy]:
        """Return the workspace's studies, then those of other workspaces in `--storage`; without any, a server's."""
        studies = [*self.own_studies, *self._shared_storage_studies]
        return studies or (self._list_mlflow_record_copies() if self._server else [])

    def list_last_run_studies(self) -> list[StoredStudy]:
        """Return the studies of the last run."""
        if not (studies := self.own_studies or self.list_studies()):
            raise self._create_no_studies_error()
        studies = [study for study in studies if self._belongs_to_workspace(study)] or studies
        last_written_at = max(study.entry.written_at for study in studies)
        return [study for study in studies if study.entry.written_at > last_written_at - _SAME_RUN_SECONDS]

    def find_study_by_provenance(
        self, name: str | None, data: str | None, experiment_name: str | None
    ) -> StoredStudy | None:
        """Return the study that a recipe's provenance names."""
        for list_candidates in (lambda: self.own_studies, self._list_mlflow_record_copies):
            studies = [study for study in list_candidates() if (study.entry.name, study.entry.data) == (name, data)]
            studies = [study for study in studies if experiment_name in (study.name, study.entry.title)] or studies
            if studies:
                return _get_last_written_study(
                    [study for study in studies if self._belongs_to_workspace(study)] or studies
                )
        return None

    def _belongs_to_workspace(self, study: StoredStudy) -> bool:
        return study.entry.workspace_id == (self._workspace_id if self._server else "")

    def _is_logged_to_server(self, study: StoredStudy) -> bool:
        return study.experiment is not None and study.experiment.server == self._server

    @functools.cached_property
    def _shared_storage_studies(self) -> list[StoredStudy]:
        """The studies that other workspaces have written to `--storage`, or that only it still has."""
        if not self._storage:
            return []
        storage = open_storage(resolve_store_location(self._workspace, self._storage))
        if storage == open_workspace_storage(self._workspace):
            return []
        own_titles = {study.entry.title for study in self.own_studies}
        studies: list[StoredStudy] = []
        for study in list_study_directories(storage):
            entry = study.entry
            if entry.workspace_id != self._workspace_id or entry.title not in own_titles:
                is_taken = entry.title in own_titles or any(other.entry.title == entry.title for other in studies)
                study.alias = (
                    add_workspace_id_to_title(entry.title, entry.workspace_id or "local") if is_taken else None
                )
                studies.append(study)
        return studies

    def _list_mlflow_record_copies(self) -> list[StoredStudy]:
        """Return MLflow's record copies. Those in the workspace's database matter only for renamed experiments."""
        if not self._server and not can_write_database(self._workspace):
            return []
        from reports.tracking.client import TrackingClient, translate_tracking_errors
        from reports.tracking.record_copy import list_record_copies

        tracking = TrackingClient(self._workspace, self._tracking_uri)
        with translate_tracking_errors():
            copies = list_record_copies(tracking)
        own_titles = {study.entry.title for study in self.own_studies}
        for copy in copies:
            if copy.entry.title in own_titles and not self._belongs_to_workspace(copy):
                copy.alias = add_workspace_id_to_title(copy.entry.title, copy.entry.workspace_id or "unknown")
        return list(copies)

    def _select_study_of_any_workspace(self, name: str, studies: Sequence[StoredStudy]) -> StoredStudy | None:
        """Return the study called `name`. Raise InputError if only other workspaces match, and ambiguously."""
        if study := next((study for study in studies if name in (study.name, study.alias)), None):
            return study
        namesakes = _filter_by_study_name(name, studies)
        own_namesakes = [study for study in namesakes if study.entry.workspace_id == self._workspace_id]
        owners = {study.entry.workspace_id for study in namesakes}
        if not own_namesakes and (len(owners) > 1 or (any(owners) and self._workspace_id)):
            raise InputError(
                f"the study '{name}' was recorded by other workspaces than {self._workspace.resolve()}; "
                f"pass the --output that it used, or name one of {_format_names(namesakes)}"
            )
        return _select_study_by_name(name, own_namesakes or namesakes)

    def _resolve_copy_to_workspace_study(self, copy: StoredStudy) -> StoredStudy:
        for study in filter(self._is_logged_to_server, self.own_studies):
            if study.experiment and copy.experiment and study.experiment.key == copy.experiment.key:
                study.experiment = copy.experiment  # It was renamed in the UI.
                return study
        return copy

    def _format_searched_locations(self) -> str:
        sources = [str(self._workspace), self._storage, self._server and resolve_tracking_uri(self._tracking_uri)]
        return " or ".join(filter(None, sources))

    def _create_no_studies_error(self) -> InputError:
        return InputError(
            f"{self._format_searched_locations()} holds no study; run one, or pass the --output, --storage or "
            "--tracking-uri that it used"
        )


def _select_study_by_name(
    name: str, studies: Sequence[StoredStudy], *, accept_titles: bool = True
) -> StoredStudy | None:
    """Return the study called `name`. Disable `accept_titles` on a server, where another workspace may use a title."""
    if study := next((study for study in studies if study.name == name), None):
        return study
    namesakes = _filter_by_study_name(name, studies)
    namesakes = namesakes or [study for study in studies if accept_titles and study.entry.title == name]
    namesakes = [study for study in namesakes if study.entry.dataset != "demo"] or namesakes
    if len({(study.entry.dataset, study.entry.population) for study in namesakes}) > 1:
        raise InputError(f"the study '{name}' ran on several datasets; name one of {_format_names(namesakes)}")
    return _get_last_written_study(namesakes) if namesakes else None


def _filter_by_study_name(name: str, studies: Sequence[StoredStudy]) -> list[StoredStudy]:
    """Return the studies called `name`, which may also be the path of the space file."""
    stem = Path(name).stem if name.endswith(".yaml") else name
    exact_matches = [study for study in studies if study.entry.name == name]
    return exact_matches or [study for study in studies if study.entry.name == stem]


def _get_last_written_study(studies: Sequence[StoredStudy]) -> StoredStudy:
    return max(studies, key=lambda study: study.entry.written_at)


def _format_names(studies: Sequence[StoredStudy]) -> str:
    return ", ".join(f"'{study.alias or study.name}'" for study in studies)
