"""The next steps after a study. Following advice costs GPU-hours, so each step is based on a confidence interval."""

from mdfe.cli.formatting import format_count
from reports.analysis.ranking import StudyAnalysis
from reports.rendering.summary_text import join_quoted_row_titles
from reports.schema import DEFAULT_MAX_SEEDS, MAX_AUTO_SEEDS, MIN_VERDICT_SEEDS

MAX_SUGGESTED_VALIDATION_FRACTION = 0.5


def format_advice(analysis: StudyAnalysis) -> str:
    """Return the recommendation with its reason, followed by the next steps."""
    if analysis.failed_trial_count:
        return "Remove the cause of the failure, and run the same command again."
    if not analysis.study.complete:
        return "Let the study finish." if analysis.study.under_way else "Run the same command again to resume it."
    if (winner := analysis.winner) is None:
        return (
            f"{analysis.recommendation.reason} Relax `constraints`." if analysis.best else _suggest_next_steps(analysis)
        )
    action = "Keep the reference." if winner is analysis.reference else f"Use {join_quoted_row_titles([winner])}."
    return f"{action} {analysis.recommendation.reason} {_suggest_next_steps(analysis)}".rstrip()


def _suggest_next_steps(analysis: StudyAnalysis) -> str:
    study = analysis.study
    if study.selection:
        return "Report these scores as they are: selecting another row by them biases its score upwards."
    if analysis.best is None or analysis.score_table is None or analysis.reference not in analysis.compared_rows:
        if study.design == "optimize" and analysis.compared_rows:
            return "Raise the budget and run again, so that other recipes are compared with the reference."
        return "A verdict needs the reference and another row that both finish."
    if not analysis.has_verdicts:
        if len(analysis.best.trials) >= MIN_VERDICT_SEEDS:
            return f"Too few identities were scored for a verdict. {_suggest_more_identities(analysis)}"
        if study.design == "optimize":
            return "For a verdict, run again with `confirm: {seeds: auto}` and a budget that covers those seeds."
        return "For a verdict, run again with `--seeds auto`; finished trials are reused."
    steps = [
        f"The best {key} is at the {bound} bound of the searched range; extend the range."
        for key, bound in analysis.find_boundary_optima()
    ]
    if unsettled_names := {summary.row.name for summary in analysis.list_rows_with_verdict("unsettled")}:
        intervals = analysis.score_table.compare_with_control(analysis.compared_rows.index(analysis.reference))
        steps.append(_suggest_more_seeds(analysis, unsettled_names, int(intervals.is_limited_by_identities().sum())))
    return " ".join(steps)


def _suggest_more_seeds(analysis: StudyAnalysis, unsettled_names: set[str], identity_limited_count: int) -> str:
    study, unsettled_rows = analysis.study, format_count(len(unsettled_names), "unsettled row")
    if pending_names := set(analysis.list_rows_for_next_seed(study.most_seeds)) - {study.reference}:
        return (
            f"The budget ended before {format_count(len(pending_names), 'row')} had the seeds for a verdict; raise it."
        )
    seed_count = max(study.most_seeds or 0, *(len(summary.trials) for summary in analysis.compared_rows))
    max_seeds = DEFAULT_MAX_SEEDS if seed_count < DEFAULT_MAX_SEEDS else min(2 * seed_count, MAX_AUTO_SEEDS)
    if promising_names := unsettled_names.intersection(analysis.list_rows_for_next_seed(max_seeds)):
        setting = "seeds: auto" if max_seeds == DEFAULT_MAX_SEEDS else f"seeds: {{auto: {max_seeds}}}"
        setting = f"confirm: {{{setting}}}" if study.design == "optimize" else setting
        setting = "--seeds auto" if max_seeds == DEFAULT_MAX_SEEDS and not study.most_seeds else setting
        subset = "" if promising_names == unsettled_names else f"{len(promising_names)} of "
        return (
            f"More seeds may settle {subset}the {unsettled_rows}: run again with `{setting}`, which adds them only "
            "where they help."
        )
    if identity_limited_count == len(unsettled_names):
        identity_count = len(analysis.reference.finished_outcomes[0].identities["queries"])
        identities = format_count(identity_count, "identity", "identities")
        return (
            f"More seeds cannot settle the {unsettled_rows}: the {identities} scored are the limit. "
            f"{_suggest_more_identities(analysis)}"
        )
    return f"Even {max_seeds} seeds are unlikely to settle the {unsettled_rows}."


def _suggest_more_identities(analysis: StudyAnalysis) -> str:
    study = analysis.study
    if study.split == "test":
        return "The test split is fixed. `split: validation` with a large `validation_fraction` may score more."
    scored_count = len(analysis.reference.finished_outcomes[0].identities["queries"])
    # The minimum size of the validation split can make this larger than `validation_fraction`.
    scored_fraction = max(study.validation_fraction, scored_count / (scored_count + study.counts["identities"]))
    fraction = min(round(2 * scored_fraction, 2), MAX_SUGGESTED_VALIDATION_FRACTION)
    if fraction <= scored_fraction:
        return "A larger `validation_fraction` would leave too few identities to train on; add some to the dataset."
    return f"To score more, set `validation_fraction: {fraction:g}` in the space; every trial then trains again."
