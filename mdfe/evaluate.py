"""Score a saved model on a dataset's test split, time it, and optionally write an error report."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.cli import command_line
from mdfe.errors import InputError, format_suggestion
from mdfe.inference import model_options
from mdfe.inference.protocol import EvaluationProtocol, EvaluationSettings, TrackMatching

if TYPE_CHECKING:
    from mdfe.datasets.dataset import Dataset
    from mdfe.inference.model_evaluation import ModelEvaluation
    from mdfe.inference.model_file import LoadedModel


def evaluate_model(arguments: argparse.Namespace) -> command_line.CommandResult:
    protocol = EvaluationProtocol(arguments.protocol)
    if arguments.track_matching and not protocol.uses_tracks:
        raise InputError(f"--track-matching needs --protocol image-to-track or track-to-track, not {protocol}")
    if arguments.compare and not arguments.report:
        raise InputError(f"--compare {arguments.compare} needs --report DIR")
    if arguments.report and (arguments.report.is_file() or arguments.report.suffix.lower() == ".html"):
        raise InputError(f"--report {arguments.report}: expected a directory, in which index.html is written")

    from mdfe.cli.console import print_message, track_progress
    from mdfe.datasets.loading import open_dataset
    from mdfe.datasets.split_data import get_default_test_task
    from mdfe.inference.model_evaluation import (
        count_duplicates_and_reject_leaks,
        evaluate_on_split,
        prepare_evaluation_split,
    )
    from mdfe.io.locking import get_cache_directory

    cache_directory = get_cache_directory(arguments.output)
    dataset = open_dataset(command_line.resolve_data_path(arguments.data), cache_directory)
    get_default_test_task(dataset)  # Raises without a test split.
    if arguments.test_list and arguments.test_list not in dataset.tests:
        raise InputError(f"--test-list {arguments.test_list}: {format_suggestion(arguments.test_list, dataset.tests)}")
    for note in dataset.notes:
        print_message(note)
    models = [(_load_model(arguments, path, dataset), path) for path in (arguments.model, arguments.compare) if path]
    model = models[0][0]
    settings = EvaluationSettings(
        protocol=protocol,
        track_matching=TrackMatching(arguments.track_matching or "mean") if protocol.uses_tracks else None,
        trapezoid=arguments.ap == "trapezoid",
        rerank=model_options.should_rerank(arguments, model),
    )
    if arguments.report:
        from mdfe.inference import error_report

        arguments.report.mkdir(parents=True, exist_ok=True)  # Fail on an invalid path before embedding.

    results, report_sections = [], []
    for name in [arguments.test_list] if arguments.test_list else dataset.tests:
        split = prepare_evaluation_split(dataset, name, protocol, cache_directory, track_progress)
        for other_model, path in models[1:]:  # Reject a leak before the first model embeds.
            count_duplicates_and_reject_leaks(other_model.file, path, split, track_progress)
        evaluations = [evaluate_on_split(*model_and_path, split, settings, track_progress) for model_and_path in models]
        for evaluation in evaluations:
            _print_evaluation(evaluation, f"{evaluation.model_path} on " * (len(evaluations) > 1))
        results.append(_build_json_result(*evaluations))
        if arguments.report:
            report_sections.append(error_report.build_section(*evaluations))
    report_path = error_report.write_report(arguments.report, report_sections) if arguments.report else None
    if report_path:
        print_message(f"Error report: {report_path}")
    return results[0] | {"dataset": dataset.name, "tests": results, "report": report_path}, True


def _load_model(arguments: argparse.Namespace, path: Path, dataset: Dataset) -> LoadedModel:
    model = model_options.load_model_from_arguments(arguments, path)
    if dataset.layout == "demo" and model.file.dataset != "demo":
        raise InputError(f"--data is missing, and {path} was trained on {model.file.dataset}, not on the demo")
    return model


def _build_json_result(evaluation: ModelEvaluation, baseline: ModelEvaluation | None = None) -> dict[str, Any]:
    settings, model = evaluation.settings, evaluation.model
    is_count_known = evaluation.duplicate_count or model.file.training_images.is_complete
    result = {
        "test": evaluation.split.name,
        **evaluation.scores.summary(),
        "unmatched": evaluation.unmatched_count,
        "images": len(evaluation.split.entries),
        "batch_size": model.batch_size,
        "batch_seconds": evaluation.batch_seconds,
        "inference_seconds": evaluation.inference_seconds,
        "thresholds": evaluation.thresholds,
        "copies": evaluation.duplicate_count if is_count_known else None,
        "cameras": evaluation.compute_camera_scores(),
        "model": str(evaluation.model_path),
        "protocol": settings.protocol,
        "track_matching": settings.track_matching,
        "ap": "trapezoid" if settings.trapezoid else "mean",
        "rerank": settings.rerank,
        "precision": model.precision,
    }
    return result | ({"compare": _build_json_result(baseline)} if baseline else {})


def _print_evaluation(evaluation: ModelEvaluation, prefix: str) -> None:
    from mdfe.cli.console import print_message
    from mdfe.device.detection import get_device_name
    from mdfe.inference.evaluation import describe_threshold

    split, model = evaluation.split, evaluation.model
    scores = ", ".join(f"{metric} {value:.2f}" for metric, value in evaluation.scores.summary().items())
    print_message(f"{prefix}{split.dataset.name} {split.name}, {evaluation.describe_settings()}: {scores}")
    for note in evaluation.list_notes():
        print_message(f"  {note}")
    for threshold in evaluation.thresholds:
        print_message(f"  {describe_threshold(threshold)}{' (before re-ranking)' * evaluation.settings.rerank}")
    print_message(
        f"  Inference on {get_device_name(model.device.type)} in {model.precision}: "
        f"{evaluation.inference_seconds:.2f} s for {len(split.entries):,} images, "
        f"{1000 * evaluation.batch_seconds:.0f} ms per batch of {model.batch_size}"
    )


def build_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("mdfe.evaluate", __doc__)
    model_options.add_model_options(parser)
    model_options.add_device_options(parser)
    model_options.add_rerank_option(parser)
    command_line.add_data_option(parser, "the demo, for a model trained on it")
    parse_path = command_line.parse_path
    parser.add_argument(
        "--protocol",
        choices=[protocol.value for protocol in EvaluationProtocol],
        default="normal",
        help="normal (default) is image-to-image; swapped exchanges its query and gallery",
    )
    parser.add_argument(
        "--track-matching",
        choices=[matching.value for matching in TrackMatching],
        help="match a track by its mean vector (default) or by its nearest image",
    )
    parser.add_argument("--ap", choices=("mean", "trapezoid"), default="mean", help="trapezoid is VeRi's official AP")
    parser.add_argument("--test-list", metavar="SIZE", help="one of VehicleID's or VERI-Wild's lists (default: all)")
    parser.add_argument("--report", type=parse_path, metavar="DIR", help="write an error report to DIR/index.html")
    parser.add_argument(
        "--compare",
        type=parse_path,
        metavar="MODEL",
        help="with --report: a baseline model, for per-query gains and losses",
    )
    parser.add_argument(
        "--output", type=parse_path, default=Path("runs"), metavar="DIR", help="the workspace (default: runs/)"
    )
    return parser


if __name__ == "__main__":
    command_line.run_command(build_parser(), evaluate_model)
