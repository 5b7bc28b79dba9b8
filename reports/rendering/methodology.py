"""How a study's results were produced: data, epochs, hardware and library versions."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from mdfe.cli.formatting import format_count
from reports.analysis.ranking import StudyAnalysis
from reports.schema import PROTOCOL, TrialOutcome, TrialState, VersionSpan


def describe_methodology(analysis: StudyAnalysis) -> dict[str, str]:
    """Return the entries of the report's methodology section, by heading."""
    study, trials, counts = analysis.study, analysis.trials, analysis.study.counts
    outcomes = [trial.outcome for trial in trials]
    state_counts = Counter(outcome.status for outcome in outcomes)
    hours = sum(trial.outcome.hours * trial.own_epochs / trial.outcome.epoch for trial in trials if trial.own_epochs)
    validation_split = (
        f"training identities held out for validation (validation_fraction {study.validation_fraction:g})"
    )
    split = validation_split if study.split == "validation" else "the test split"
    return {
        "Data": f"{study.dataset}: trained on {counts['images']:,} images of {counts['identities']:,} identities "
        f"(content hash {study.data[:8]})",
        "Split": f"{split}: {counts['queries']:,} queries, {counts['gallery']:,} gallery images",
        "Protocol": f"{PROTOCOL}: each query image ranks single gallery images",
        "Trials": ", ".join(f"{count} {state.display_name}" for state, count in state_counts.items()),
        "Epochs": _describe_epochs(analysis),
        format_hours_label(analysis): f"{hours:.3g}",
        "Hardware": ", ".join(sorted({device for outcome in outcomes for device in outcome.devices})),
        "Precision": ", ".join(sorted({trial.precision for trial in trials})),
        "Code": f"{', '.join(sorted({trial.code for trial in trials}))} (one hash per set of blocks and losses); "
        f"{', '.join(sorted({outcome.software for outcome in outcomes} - {''}))}",
        **({"Published scores": study.citation} if analysis.published_metrics else {}),
    }


def _describe_epochs(analysis: StudyAnalysis) -> str:
    rows, trials = analysis.study.rows, analysis.trials
    requested_count = sum(row.recipe["epochs"] * len(row.trials) for row in rows)
    trained_count = sum(trial.own_epochs for trial in trials)
    shared_count = sum(trial.outcome.epoch for trial in trials) - trained_count
    skipped_count = sum(
        row.recipe["epochs"] - trial.outcome.epoch
        for row in rows
        for trial in row.trials
        if trial.outcome.status in (TrialState.PAUSED, TrialState.DIVERGED)
    )
    return (
        f"{requested_count:,} requested, {trained_count:,} trained; {shared_count:,} saved by shared checkpoints and "
        f"{skipped_count:,} by pausing or divergence"
    )


def format_hours_label(analysis: StudyAnalysis) -> str:
    return "GPU-hours" if analysis.study.device == "cuda" else "CPU hours"


def format_versions(span: VersionSpan) -> str:
    return ", ".join(f"{name} {version}" for name, version in span.versions.items())


def list_differing_versions(outcomes: Iterable[TrialOutcome]) -> list[str]:
    """Return "NAME VERSION" for each library that trained or scored these trials in more than one version."""
    versions_by_name: defaultdict[str, set[str]] = defaultdict(set)
    for outcome in outcomes:
        scored_with = outcome.software.partition(" ")[::2]
        for name, version in (scored_with, *(item for span in outcome.trained_with for item in span.versions.items())):
            versions_by_name[name].add(version)
    return [
        f"{name} {version}"
        for name, versions in versions_by_name.items()
        if len(versions) > 1
        for version in sorted(versions)
    ]


def describe_training_versions(analysis: StudyAnalysis) -> list[str]:
    """Return a line per set of versions; if there are several, with the epochs that each trained."""
    trial_counts: dict[str, Counter[tuple[int, int]]] = {}
    for trial in analysis.trials:
        for span in trial.outcome.trained_with:
            description = format_versions(span) or "Not recorded (mdfe-search 0.2.0 or earlier)"
            trial_counts.setdefault(description, Counter())[span.first_epoch, span.last_epoch] += 1
    if len(trial_counts) == 1:
        return list(trial_counts)
    return [
        f"{description}: "
        + ", ".join(
            f"epochs {first} to {last} of {format_count(count, 'trial')}"
            for (first, last), count in sorted(counts.items())
        )
        for description, counts in trial_counts.items()
    ]
