"""A run from start to end: plan, train what the store lacks, record and report."""

import contextlib
import functools
import shlex
from pathlib import Path
from typing import Any

from mdfe.cli.command_line import CommandResult, resolve_tracking_uri
from mdfe.cli.console import print_message
from mdfe.cli.formatting import format_count
from mdfe.errors import prefix_errors
from mdfe.io.locking import lock_directory
from mdfe.recipe import Recipe
from mdfe.training.checkpoint_store import resolve_store_location
from reports.analysis.ranking import StudyAnalysis
from reports.rendering import json_output
from reports.rendering.cross_dataset import print_cross_dataset_table, render_cross_dataset_report
from reports.rendering.html import PAGE_FILENAME
from reports.rendering.terminal import print_summary
from reports.schema import TrialState
from reports.storage.report_files import LocalDirectory, get_report_directory
from reports.tracking.client import TrackingClient
from search.backends.base import ComputeBackend
from search.backends.local import LocalBackend
from search.backends.ray_session import connect_to_cluster, create_scratch_directory
from search.backends.worker_config import WorkerConfig
from search.execution import planning, preflight
from search.execution.controller import Controller
from search.execution.progress_reporter import ProgressReporter
from search.execution.recorder import StudyRecorder
from search.execution.request import RunRequest
from search.execution.worker_process import start_worker
from search.storage.migrations import InitialWeightsAudit, migrate_workspace
from search.storage.optuna_journal import update_journal
from search.storage.result_store import ResultStore

LOG_DIRECTORY_NAME = "logs"


def run_studies(request: RunRequest) -> CommandResult:
    with lock_directory(request.workspace):
        with contextlib.ExitStack() as stack:
            scratch_directory = stack.enter_context(create_scratch_directory(request.workspace))
            splits = request.load_splits()
            store = _open_and_migrate_store(request)
            tracking = _connect_to_tracking_server(request)
            # The stored hardware lets a run without work finish without importing torch or Ray.
            hardware, backend = planning.get_stored_hardware(request, store), None
            controller = planning.plan_studies(request, splits, store, hardware) if hardware else None
            if controller is None or controller.has_work:
                backend = _create_backend(request, scratch_directory, stack)
                if controller is None or backend.node_info.hardware != hardware:  # All keys depend on the hardware.
                    controller = planning.plan_studies(request, splits, store, backend.node_info.hardware)
            planning.print_and_summarize_plan(request, controller)
            if tracking:
                print_message(f"Logging to {tracking.describe_location()}.")
            recorder = StudyRecorder(store, controller.studies.values(), request.workspace, tracking)
            if backend and controller.has_work:
                preflight.require_disk_space(controller, backend.cache_directory)
                recorder.check_write_access()
                controller.commit()
                _train_trials(request, controller, backend, recorder, scratch_directory)
            else:
                controller.commit()
        recorder.finish()
        report_paths, analyses = _write_final_reports(controller, recorder)
        cross_dataset_paths = _write_cross_dataset_reports(request, controller, recorder, report_paths)
        update_journal(request.workspace)
        _print_failures(request, controller, recorder)
        _print_next_commands(request, recorder, report_paths)
    has_failed_trial = any(trial.outcome.status == TrialState.FAILED for trial in controller.trials)
    document = _build_run_result_json(request, controller, report_paths, analyses)
    document["cross_dataset_reports"] = cross_dataset_paths
    return document, recorder.is_mlflow_current and not has_failed_trial


def _open_and_migrate_store(request: RunRequest) -> ResultStore:
    store = ResultStore(resolve_store_location(request.workspace, request.storage))
    store.initialize()
    migrate_workspace(request.workspace, store)
    InitialWeightsAudit(store).verify_checkpoints(_is_derived_from_pretrained)
    return store


def _is_derived_from_pretrained(recipe: Recipe, checkpoint: bytes) -> bool:
    from mdfe.training.pretrained import is_derived_from_pretrained  # Imports torch, which few stores need here.

    return is_derived_from_pretrained(recipe, checkpoint)


def _connect_to_tracking_server(request: RunRequest) -> TrackingClient | None:
    """Connect now, so that an error is reported before training. The recorder opens the workspace's own database."""
    if not resolve_tracking_uri(request.tracking_uri):
        return None
    return TrackingClient(request.workspace, request.tracking_uri, create=True)


def _create_backend(request: RunRequest, scratch_directory: Path, stack: contextlib.ExitStack) -> ComputeBackend:
    """`stack` holds the connection to a cluster."""
    recipes = [row.recipe for _, rows in request.spaces for row in rows]
    options = request.gpus_per_trial, recipes, request.max_concurrent
    if request.address is None:
        with prefix_errors("--gpus-per-trial: "):
            return LocalBackend(scratch_directory, request.cache_directory, *options)
    stack.enter_context(connect_to_cluster(scratch_directory, request.address))
    from search.backends.ray_cluster import RayClusterBackend  # Ray reads its environment on import.

    return RayClusterBackend(*options)


def _train_trials(
    request: RunRequest,
    controller: Controller,
    backend: ComputeBackend,
    recorder: StudyRecorder,
    scratch_directory: Path,
) -> None:
    store, studies = controller.store, controller.studies.values()
    for study in studies:
        preflight.check_components(study, scratch_directory)
    config = _create_worker_config(request, controller, backend)
    try:
        with backend.prepare_workers(config, store, preflight.list_required_images(studies)):
            from search.execution.tune_adapter import run_jobs

            store.put_hardware(config.hardware)
            progress = ProgressReporter(controller)
            recorder.start(progress.remaining_work)
            precisions = " and ".join(sorted({trial.fingerprint.precision for trial in controller.trials}))
            slots = format_count(backend.count_slots(), "trial")
            print_message(f"Training on {backend.node_info.device_name} in {precisions}, {slots} at a time.")
            with progress.show_progress():
                run_jobs(
                    controller,
                    functools.partial(start_worker, config),
                    backend.trial_resources,
                    backend.count_slots,
                    scratch_directory,
                    request.workspace / LOG_DIRECTORY_NAME,
                    on_poll=lambda: recorder.update(controller.change_count, progress.remaining_work),
                )
    except BaseException:
        controller.on_interrupt()
        recorder.finish(is_interrupted=True)
        raise
    finally:
        with contextlib.suppress(OSError):  # Only estimates depend on the timings, and this must not mask an error.
            store.update_timings(controller.compute_device_hours_per_epoch())


def _create_worker_config(request: RunRequest, controller: Controller, backend: ComputeBackend) -> WorkerConfig:
    return WorkerConfig(
        storage=controller.store.location,
        store_id=controller.store.id,
        data=request.data,
        data_keys={study.split: (study.data.train_key, study.data.scored_key) for study in controller.studies.values()},
        cache=backend.cache_directory,
        weights=planning.fetch_all_weights(controller),
        hardware=backend.node_info.hardware,
        threads=backend.node_info.max_threads,
        device_share=controller.trial_manager.device_share,
    )


def _write_final_reports(controller: Controller, recorder: StudyRecorder) -> tuple[dict[str, str], list[StudyAnalysis]]:
    """Print each study's ranking. Return the report paths by study name, and the analyses."""
    report_paths, analyses = {}, []
    for name, study in controller.studies.items():
        if not study.trials:
            print_message(f"\n{name}: nothing is scored until the source study has a recommendation.")
            continue
        analyses.append(recorder.get_study(name).analysis)
        print_summary(analyses[-1])
        for note in study.scheduler.list_notes():
            print_message(note)
        if any(trial.has_ended for trial in study.trials):  # Otherwise the stored record is that of an earlier run.
            report_paths[name] = str(recorder.write_final_report(name))
            print_message(f"Report: {report_paths[name]}")
    return report_paths, analyses


def _write_cross_dataset_reports(
    request: RunRequest, controller: Controller, recorder: StudyRecorder, report_paths: dict[str, str]
) -> dict[str, str]:
    """Print and write one table per study that was scored on several datasets. Return the paths by study name."""
    paths = {}
    for source_name, source in controller.studies.items():
        names = [name for name, study in controller.studies.items() if study.source is source and name in report_paths]
        if len(names) > 1:
            analyses = [recorder.get_study(name).analysis for name in names]
            print_cross_dataset_table(analyses)
            dataset_names = " and ".join(analysis.study.scored_dataset for analysis in analyses)
            title = f"{recorder.get_study(source_name).entry.title} on {dataset_names}"
            directory = get_report_directory(request.workspace, title)
            LocalDirectory(directory).write_files(render_cross_dataset_report(analyses))
            paths[source_name] = str(directory / PAGE_FILENAME)
            print_message(f"Report: {paths[source_name]}")
    return paths


def _print_failures(request: RunRequest, controller: Controller, recorder: StudyRecorder) -> None:
    if failed_trials := [trial for trial in controller.trials if trial.outcome.status == TrialState.FAILED]:
        print_message(f"\n{format_count(len(failed_trials), 'trial')} failed; run the same command to retry.")
        print_message(f"Tracebacks: {request.workspace / LOG_DIRECTORY_NAME}")
        for trial in failed_trials:
            print_message(f"  {trial.name}: {trial.outcome.cause}")
    if not recorder.is_mlflow_current:
        print_message("\nMLflow could not be written. The results are stored: run the same command to log them.")


def _print_next_commands(request: RunRequest, recorder: StudyRecorder, report_paths: dict[str, str]) -> None:
    if study := next((study for study in map(recorder.get_study, report_paths) if study.analysis.winner), None):
        options = [] if request.workspace == Path("runs").resolve() else ["--output", str(request.workspace)]
        options += ["--tracking-uri", request.tracking_uri] if request.tracking_uri else []
        print_message(f"\nNext: python -m search.export {shlex.join([study.name, *options])}")
        print_message(f"  or: python -m search.ui {shlex.join(options)}".rstrip())


def _build_run_result_json(
    request: RunRequest, controller: Controller, report_paths: dict[str, str], analyses: list[StudyAnalysis]
) -> dict[str, Any]:
    """Return the JSON document of `search.run`."""
    verdicts: dict[tuple[str, str], str | None] = {}  # By study name and row name.
    for analysis in analyses:
        name = analysis.study.name
        for summary in analysis.compared_rows:
            verdicts[name, summary.row.name] = summary.difference.verdict if summary.difference else None
        verdicts[name, analysis.study.reference] = "reference"
    trials = planning.build_trials_json(controller)
    return {
        "epochs_planned": planning.count_planned_epochs(controller),
        "epochs_trained": controller.epochs_trained,
        "report": next(iter(report_paths.values()), None),
        "reports": report_paths,
        "demo": request.is_demo,
        "recommendations": list(map(json_output.build_recommendation_json, analyses)),
        "comparisons": [entry for analysis in analyses for entry in json_output.build_comparisons_json(analysis)],
        "effects": [entry for analysis in analyses for entry in json_output.build_effects_json(analysis)],
        "pareto_front": [entry for analysis in analyses for entry in json_output.build_pareto_front_json(analysis)],
        "trials": [trial | {"verdict": verdicts.get((trial["study"], trial["row"]))} for trial in trials],
    }
