"""Recording synthetic studies in a store and in MLflow, and querying MLflow as its UI would."""

import json
from dataclasses import replace
from pathlib import Path

from mdfe.recipe import Recipe
from reports.schema import TrialOutcome
from reports.storage.lookup import StudyLookup
from reports.storage.record_writer import RecordWriter, StudySnapshot
from reports.storage.report_files import Report
from reports.storage.study_records import list_trials, serialize_record
from reports.tracking.final_runs import log_final_training
from reports.tracking.study_logger import StudyLogger
from reports.tracking.views import RANKED_VIEW_TAG
from tests.support.study_records import create_history


def create_snapshot(record):
    return StudySnapshot(
        record, {trial.key: create_history(trial.key)[: trial.outcome.epoch] for trial in list_trials(record)}
    )


def save_study(record, workspace="runs", results=None):
    """Write `record` to the store alone."""
    return RecordWriter(Path(workspace).resolve(), record, results).write_snapshot(create_snapshot(record))


def find_study(name="made_up", workspace="runs", storage=None, tracking_uri=None):
    return StudyLookup(Path(workspace), storage, tracking_uri).find_study(name)


class RecordedRun:
    """What one `search.run` of a study writes to the store and to MLflow."""

    def __init__(self, tracking, record):
        self.tracking, self._writer = tracking, RecordWriter(tracking.workspace, record)
        self.study = self._writer.create_unsaved_study_directory(record)
        self._logger = StudyLogger(tracking, self.study)

    @property
    def experiment_id(self):
        return self._logger.experiment.id

    def write_record(self, record):
        self.study = self._writer.write_snapshot(create_snapshot(record))
        self._logger.log_study(self.study)
        return self

    def write_report(self, reuse=False):
        report = Report(self.study, reuse=reuse)
        page = report.write_to_workspace(self.tracking.workspace)
        self._logger.log_report(report)
        return page

    def list_ranked_runs(self):
        view = json.loads(self.tracking.client.get_experiment(self.experiment_id).tags[RANKED_VIEW_TAG])
        order = [f"{view['orderByKey']} DESC"]
        return self.tracking.client.search_runs([self.experiment_id], view["searchFilter"], order_by=order)

    def list_ranked_keys(self):
        return sorted(run.data.tags["key"] for run in self.list_ranked_runs())

    def get_report_run_id(self):
        return self.tracking.client.get_experiment(self.experiment_id).tags["mdfe.holder"]

    def download_report(self):
        return Path(self.tracking.client.download_artifacts(self.get_report_run_id(), "report"))


def record_study(tracking, record):
    return RecordedRun(tracking, record).write_record(record)


def map_trials(record, transform):
    return replace(record, rows=[replace(row, trials=list(map(transform, row.trials))) for row in record.rows])


def replace_trial_states(record, status, epoch):
    outcome = TrialOutcome(status=status, epoch=epoch)
    return map_trials(replace(record, complete=False), lambda trial: replace(trial, outcome=outcome, own_epochs=epoch))


def replace_trial_keys(record):
    """Return the study as it would be after an edit of the training code."""
    return map_trials(record, lambda trial: replace(trial, key=f"e{trial.key}"))


def list_trial_keys(record):
    return sorted(trial.key for trial in list_trials(record))


def create_final_history(record, **edits):
    """Return what history.json holds after the study's first row was exported, edited and trained."""
    row = record.rows[0]
    provenance = {"study": record.name, "experiment": record.title, "row": row.name, "demo": False, "data": record.data}
    training = {"key": f"f{len(edits)}", "dataset": record.dataset, "demo": False, "history": create_history("1")}
    return json.loads(json.dumps(training | {"recipe": row.export | edits, "provenance": provenance}))


def record_final_training(tracking, training):
    provenance, recipe = training["provenance"], Recipe(**training["recipe"])
    study = StudyLookup(tracking.workspace).find_study_by_provenance(
        *map(provenance.get, ("study", "data", "experiment"))
    )
    return log_final_training(tracking, study, training, recipe.get_effective_values(), [])


def write_legacy_experiment(tracking, record, release):
    """Write `record` as release "0.1.0" or "0.2.0" did, and return the experiment's ID."""
    client, document = tracking.client, json.loads(serialize_record(record)) | {"format": 1}
    tags = {f"mdfe.{name}": document[name] for name in ("dataset", "data", "population")}
    tags |= {"mdfe.study": record.name, "mdfe.slot": "a"}
    if release == "0.1.0":
        del document["scored"], document["settings"]
        for row in document["rows"]:
            row["recipe"].pop("rerank", None)
    else:
        tags |= {"mdfe.scored": record.scored, "mdfe.split": record.split, "mdfe.settings": "{}", "mdfe.written": "1"}
    experiment_id = client.create_experiment(record.title, tracking.get_artifact_location(record.name), tags)
    runs = [
        client.create_run(experiment_id, tags={"key": key, "status": "finished"}) for key in list_trial_keys(record)
    ]
    client.log_dict(runs[0].info.run_id, document, "study/a/study.json")
    client.set_experiment_tag(experiment_id, "mdfe.holder", runs[0].info.run_id)
    return experiment_id
