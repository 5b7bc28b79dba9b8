"""Experiments and their tags. Users may rename an experiment, so its name does not identify it."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Experiment, Param, Run, ViewType
from mlflow.exceptions import MlflowException

from mdfe.fingerprint.digests import hash_values
from reports.storage.study_records import ExperimentLink, StoredStudy, StudyEntry
from reports.tracking.artifacts import ArtifactDirectory
from reports.tracking.client import TrackingClient, fetch_all_pages
from reports.tracking.runs import KEY_TAG
from reports.tracking.views import FINALS_VIEW_TAG, RANKED_VIEW_TAG, format_view_link

STUDY_TAG = "mdfe.study"
WORKSPACE_TAG = "mdfe.workspace"  # The ID of the workspace that writes the experiment, or `EMBEDDED_WORKSPACE`.
EMBEDDED_WORKSPACE = "embedded"
FINALS_TAG = "mdfe.finals"  # The dataset, on an experiment of final trainings that belong to no study.
_REPORT_RUN_TAG = "mdfe.holder"
_SETTINGS_TAG, _WRITTEN_TAG, _TITLE_TAG = "mdfe.settings", "mdfe.written", "mdfe.first_name"
_TAGS_BY_FIELD = {"name": STUDY_TAG} | {
    field: f"mdfe.{field}" for field in ("dataset", "data", "population", "scored", "split")
}
_DESCRIPTION_TAG = "mlflow.note.content"
_DESCRIPTION = "The report is in the [artifacts of this run](#/experiments/{}/runs/{}/artifacts)."
_LINKED_RUN = re.compile(r"(?<=\[artifacts of this run\]\(#/experiments/)\w+/runs/\w+")
_WRITE_CHECK = "write check"


class TrackedExperiment:
    """An experiment with a cache of its tags, so that only changes are sent."""

    def __init__(self, tracking: TrackingClient, experiment: Experiment) -> None:
        self.tracking, self._client, self.id = tracking, tracking.client, experiment.experiment_id
        self._cache_experiment_fields(experiment)

    def _cache_experiment_fields(self, experiment: Experiment) -> None:
        self._entity, self.name, self.tags = experiment, experiment.name, dict(experiment.tags)
        self.is_active = experiment.lifecycle_stage == "active"
        self.link = ExperimentLink(self.tracking.server_hash, f"{self.id}:{experiment.creation_time}", self.name)

    def reload(self) -> None:
        """Refresh the cached name, tags and lifecycle stage, which users can change in the UI."""
        self._cache_experiment_fields(self._client.get_experiment(self.id))

    @property
    def has_study(self) -> bool:
        """Whether it is active, and a study has been logged to it."""
        return self.is_active and (RANKED_VIEW_TAG in self.tags or _REPORT_RUN_TAG in self.tags)

    def parse_study_entry_from_tags(self) -> StudyEntry:
        """Return the inverse of `format_entry_tags`. A tag that was removed gives an empty field."""
        workspace_id = self.tags.get(WORKSPACE_TAG, "")
        try:
            written_at, settings = float(self.tags[_WRITTEN_TAG]), json.loads(self.tags.get(_SETTINGS_TAG, "{}"))
        except KeyError, ValueError:
            written_at, settings = (self._entity.last_update_time or 0) / 1000, {}
        fields: dict[str, Any] = {field: self.tags.get(tag, "") for field, tag in _TAGS_BY_FIELD.items()}
        return StudyEntry(
            **fields,
            title=self.tags.get(_TITLE_TAG, self.name),
            workspace_id="" if workspace_id == EMBEDDED_WORKSPACE else workspace_id,
            settings=settings,
            written_at=written_at,
        )

    def set_tags(self, tags: Mapping[str, str]) -> None:
        for name, value in tags.items():
            if self.tags.get(name) != value:
                self._client.set_experiment_tag(self.id, name, value)
                self.tags[name] = value

    def delete_tag(self, name: str) -> None:
        if self.tags.pop(name, None) is not None:
            self._client.delete_experiment_tag(self.id, name)

    def open_artifacts(self, path: str) -> ArtifactDirectory:
        """Return artifacts that belong to no run, and that the UI therefore does not show."""
        return ArtifactDirectory.from_location(self.tracking, self._entity.artifact_location, path)

    def open_report_artifacts(self) -> ArtifactDirectory | None:
        """Return the report's directory in a trial's run, where the UI shows it; None if there is no such run.

        The UI hides a deleted run's artifacts, so they are then copied to another run.
        """
        self.reload()
        run = previous_run = self._find_run_with_report_artifacts()
        if not run or run.info.lifecycle_stage != "active":
            run = next(iter(self._client.search_runs([self.id], f"tags.`{KEY_TAG}` != ''", max_results=1)), None)
        if run is None:
            return None
        directory = ArtifactDirectory.from_location(self.tracking, run.info.artifact_uri, "report")
        if run is not previous_run:
            if previous_run:
                ArtifactDirectory.from_location(self.tracking, previous_run.info.artifact_uri, "report").copy_to(
                    directory
                )
            # The description is the user's. It starts as a link to the report, and only that link is updated.
            description = self.tags.get(_DESCRIPTION_TAG, _DESCRIPTION.format(self.id, run.info.run_id))
            description = _LINKED_RUN.sub(f"{self.id}/runs/{run.info.run_id}", description)
            self.set_tags({_DESCRIPTION_TAG: description, _REPORT_RUN_TAG: run.info.run_id})
        return directory

    def _find_run_with_report_artifacts(self) -> Run | None:
        """Return the run in `_REPORT_RUN_TAG` or, if that tag was removed, in the description's link."""
        link = _LINKED_RUN.search(self.tags.get(_DESCRIPTION_TAG, ""))
        run_id = self.tags.get(_REPORT_RUN_TAG) or (link[0].rpartition("/")[2] if link else None)
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                return None
            raise
        self.set_tags({_REPORT_RUN_TAG: run.info.run_id} if run else {})
        return run

    def check_write_access(self) -> None:
        """Write a parameter and an artifact to a temporary run, and an artifact to the experiment."""
        run = self._client.create_run(self.id, run_name=_WRITE_CHECK).info
        try:
            self._client.log_batch(run.run_id, params=[Param("purpose", _WRITE_CHECK)])
            run_artifacts = ArtifactDirectory.from_location(self.tracking, run.artifact_uri, "check")
            for directory in (run_artifacts, self.open_artifacts("check")):
                directory.write_files({"check.txt": _WRITE_CHECK.encode()})
                directory.read_file("check.txt")
        finally:
            with contextlib.suppress(Exception):  # Logging needs no permission to delete runs.
                self._client.set_terminated(run.run_id)
                self._client.delete_run(run.run_id)


def format_entry_tags(entry: StudyEntry) -> dict[str, str]:
    tags = {tag: getattr(entry, field) for field, tag in _TAGS_BY_FIELD.items()}
    tags |= {_TITLE_TAG: entry.title, _SETTINGS_TAG: json.dumps(entry.settings, sort_keys=True)}
    return tags | {WORKSPACE_TAG: entry.workspace_id or EMBEDDED_WORKSPACE, _WRITTEN_TAG: f"{entry.written_at:.3f}"}


def list_experiments(tracking: TrackingClient) -> list[TrackedExperiment]:
    """Return all experiments, including deleted ones, whose names stay reserved."""
    entities = fetch_all_pages(tracking.client.search_experiments, ViewType.ALL)
    return [TrackedExperiment(tracking, entity) for entity in entities]


def create_experiment(tracking: TrackingClient, name: str, tags: Mapping[str, str]) -> TrackedExperiment:
    tags = {**tags, "mlflow.experimentKind": "custom_model_development"}  # Else the UI opens its view for LLMs.
    location = tracking.get_artifact_location(hash_values(name)[:12])
    return TrackedExperiment(
        tracking, tracking.client.get_experiment(tracking.client.create_experiment(name, location, tags))
    )


def find_linked_experiment(tracking: TrackingClient, study: StoredStudy) -> TrackedExperiment | None:
    """Return the experiment that `study` was last logged to, if it is active in this MLflow."""
    link = study.experiment
    if link is None or link.server != tracking.server_hash:
        return None
    return next((item for item in list_experiments(tracking) if item.is_active and item.link.key == link.key), None)


def list_ui_links(tracking: TrackingClient) -> dict[str, str]:
    """Return URL fragments of MLflow's UI by label: each study's ranking, and each list of final trainings."""
    links = {}
    for experiment in list_experiments(tracking):
        tags, name = experiment.tags, experiment.name
        if experiment.has_study:
            links[name] = format_view_link(experiment.id, tags, RANKED_VIEW_TAG)
        if experiment.is_active and FINALS_VIEW_TAG in tags:
            links[name + ", final trainings" * experiment.has_study] = format_view_link(
                experiment.id, tags, FINALS_VIEW_TAG
            )
    return links
