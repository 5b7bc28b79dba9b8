"""The findings of a study as sentences, shared by the terminal output and the report."""

from collections import Counter
from collections.abc import Sequence

from mdfe.cli.formatting import describe_unmatched_queries, format_count, format_duration
from reports.analysis.confidence_intervals import Difference
from reports.analysis.config_summary import ConfigSummary
from reports.analysis.factor_effects import Effect, Factor
from reports.analysis.ranking import StudyAnalysis
from reports.analysis.recommendation import format_cost_limits
from reports.rendering.methodology import list_differing_versions
from reports.schema import (
    MIN_VERDICT_SEEDS,
    PROTOCOL,
    REFERENCE_ROW_NAME,
    SCORE_NAMES,
    RemainingWork,
    StudyRecord,
    TrialState,
    format_value,
)

MAX_LISTED_NAMES = 6  # Rows or values in one sentence.


def join_names(names: Sequence[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Return "a, b and c", abbreviated to "a, b and 5 more" after `max_count` names."""
    names = [*names[:max_count], f"{len(names) - max_count} more"] if len(names) > max_count + 1 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def join_quoted_row_titles(summaries: Sequence[ConfigSummary]) -> str:
    return join_names([f"“{summary.title}”" for summary in summaries])


def describe_protocol(study: StudyRecord) -> str:
    return f"{study.split} split, {PROTOCOL}"


def format_headline(analysis: StudyAnalysis) -> str:
    """Return which row leads, and whether its lead is significant."""
    if analysis.best is None:
        if analysis.compared_rows:
            return "No row was compared with the reference, so there is no recommendation."
        return "No configuration has finished on all its seeds, so there is no result yet."
    describe_row = _describe_preselected_row if analysis.study.selection else _describe_leading_row
    headline = describe_row(analysis, analysis.best)
    if analysis.failed_trial_count:
        cause = f"{format_count(analysis.failed_trial_count, 'trial')} failed"
    elif not analysis.study.complete:
        cause = "The study is not finished"
    else:
        return headline
    return f"{cause}, so there is no recommendation. So far: {headline}"


def format_interval(interval: tuple[float, float]) -> str:
    return f"95% confidence interval {interval[0]:+.2f} to {interval[1]:+.2f}"


def _describe_preselected_row(analysis: StudyAnalysis, summary: ConfigSummary) -> str:
    study, difference = analysis.study, summary.difference
    text = (
        f"{join_quoted_row_titles([summary])}, selected on {describe_selection_split(analysis)}, scores "
        f"{summary.compute_mean(study.objective):.2f} {study.objective} on the test split of {study.scored_dataset}"
    )
    if difference is None:
        return f"{text}."
    interval = f" ({format_interval(difference.interval)}: {difference.verdict})" if difference.interval else ""
    scope = " over the shared seeds" * analysis.has_unequal_seeds
    return f"{text}, {difference.mean:+.2f} against the reference{scope}{interval}."


def describe_selection_split(analysis: StudyAnalysis) -> str:
    source = analysis.study.selection or analysis.study
    return f"the {source.split} split of {source.dataset}"


def _describe_leading_row(analysis: StudyAnalysis, leader: ConfigSummary) -> str:
    objective, reference = analysis.study.objective, analysis.reference
    better_rows = analysis.list_rows_with_verdict("better")
    if analysis.winner and leader in better_rows and leader in analysis.feasible_rows:
        leader = analysis.winner
    subject = join_quoted_row_titles([leader])
    if leader is reference:
        subject = "The reference" if leader.row.name == REFERENCE_ROW_NAME else f"The reference, {subject},"
    score = f"{leader.compute_mean(objective):.2f} {objective}"
    if len(analysis.compared_rows) < 2:
        return f"{subject} scores {score}; no other configuration has finished to compare it with."
    compared_row = analysis.ranking[1] if leader is reference else leader
    if (difference := compared_row.difference) is None:
        return f"{subject} scores highest, {score}, but the reference did not finish, so there are no verdicts."
    # Always the row minus the reference, so that the signs equal those in the table.
    delta = f"Δ {difference.mean:+.2f}" + " over the shared seeds" * analysis.has_unequal_seeds
    delta += f", {format_interval(difference.interval)}" if difference.interval else ""
    comparison = (
        f"the runner-up, {join_quoted_row_titles([compared_row])}, has {delta}" if leader is reference else delta
    )
    verb = "scores highest" if leader is analysis.find_row_with_highest_mean(analysis.compared_rows) else "ranks first"
    clause = f"{subject} {verb} with {score} ({comparison})"
    if difference.margin is None:
        return f"{clause}, but {_explain_missing_verdict(analysis, difference)}."
    other_row_count = len(analysis.compared_rows) - 1
    if leader in better_rows or len(analysis.list_rows_with_verdict("worse")) == other_row_count:
        return f"{subject} is best with {score} ({comparison}), a significant difference."
    if better_rows:
        better_titles = join_quoted_row_titles(better_rows)
        return f"{clause}, which may be noise. Significantly better than the reference: {better_titles}."
    if len(analysis.list_rows_with_verdict("equal")) == other_row_count:
        return f"Every row equals the reference, to within {analysis.study.tolerance:g} {objective}. {clause}."
    max_gain = max(row.difference.interval[1] for row in analysis.ranking if row.difference and row.difference.interval)
    return (
        f"No row is significantly better than the reference, and none gains more than {max_gain:.2f} {objective}. "
        f"{clause}."
    )


def _explain_missing_verdict(analysis: StudyAnalysis, difference: Difference) -> str:
    if difference.seed_count >= MIN_VERDICT_SEEDS:
        return "too few identities were scored for a verdict"
    if analysis.study.design != "optimize":
        return f"a verdict needs {MIN_VERDICT_SEEDS} seeds and this study has {difference.seed_count}"
    seed_count = difference.seed_count if analysis.has_confirmation else 0
    return f"a verdict needs {MIN_VERDICT_SEEDS} confirmation seeds and this study has {seed_count}"


def list_factor_findings(analysis: StudyAnalysis) -> list[str]:
    """Return a sentence for each factor of a grid whose effects all have a verdict."""
    return [
        _describe_factor_effects(factor, analysis.study.objective)
        for factor in analysis.factors
        if factor.is_averaged and all(effect.difference.verdict for effect in factor.effects)
    ]


def _describe_factor_effects(factor: Factor, objective: str) -> str:
    baseline = format_value(factor.baseline)
    significant_effects = [effect for effect in factor.effects if effect.difference.is_significant]
    other_effects = [effect for effect in factor.effects if not effect.difference.is_significant]
    other_levels = join_names([format_value(effect.value) for effect in other_effects])
    other_levels += " are" if len(other_effects) > 1 else " is"
    if significant_effects:
        significant_effects.sort(key=lambda effect: -effect.difference.mean)
        clauses = [_describe_significant_effect(effect, objective) for effect in significant_effects]
        conclusion, details = "has an effect", f"against {baseline}, {join_names(clauses, 3)}"
        details += f"; {other_levels} not significantly different" if other_effects else ""
    else:
        bound = max(abs(effect.difference.mean) + (effect.difference.margin or 0) for effect in other_effects)
        is_equivalent = all(effect.difference.verdict == "equal" for effect in other_effects)
        conclusion = "makes no difference" if is_equivalent else "has no significant effect"
        details = f"{other_levels} within {bound:.2f} {objective} of {baseline}"
    if not factor.interacts_with:
        return f"{factor.key} {conclusion}: {details}."
    return (
        f"{factor.key} interacts with {join_names(factor.interacts_with)}, so compare single rows. On average, "
        f"{details}."
    )


def _describe_significant_effect(effect: Effect, objective: str) -> str:
    difference = effect.difference
    size = f"{abs(difference.mean):.2f} ± {difference.margin:.2f} {objective}"
    return f"{format_value(effect.value)} is {difference.verdict} by {size}"


def list_result_caveats(analysis: StudyAnalysis) -> list[str]:
    """Return the caveats that apply to the result."""
    return [
        *analysis.study.notes,
        *_list_worse_than_initial_weights_notes(analysis),
        *_list_infeasible_and_untried_notes(analysis),
        *_list_ranking_notes(analysis),
        *_list_progress_notes(analysis),
        *_list_selection_bias_notes(analysis),
        *_list_device_version_and_query_notes(analysis),
    ]


def _list_worse_than_initial_weights_notes(analysis: StudyAnalysis) -> list[str]:
    objective, descriptions = analysis.study.objective, []
    for summary in analysis.ranking:
        initial_mean, final_mean = summary.compute_initial_mean(objective), summary.compute_mean(objective)
        if initial_mean is not None and final_mean is not None and round(final_mean, 2) < round(initial_mean, 2):
            descriptions.append(f"“{summary.title}” (from {initial_mean:.2f} to {final_mean:.2f} {objective})")
    if not descriptions:
        return []
    return [
        f"Training made the model worse than its initial weights in {join_names(descriptions, 3)}. Try a lower lr or "
        "backbone_lr_scale; a row with epochs: 0 keeps the initial weights."
    ]


def _list_infeasible_and_untried_notes(analysis: StudyAnalysis) -> list[str]:
    study, notes = analysis.study, []
    if infeasible_rows := [row for row in analysis.ranking if row.list_exceeded_limits(study.constraints)]:
        limits = format_cost_limits(study.constraints)
        notes.append(
            f"Not recommended, because the constraints allow {limits}: {join_quoted_row_titles(infeasible_rows)}."
        )
    may_skip_choices = study.design == "optimize" or bool(study.constraints)
    if may_skip_choices and study.complete and not study.selection and analysis.untried_choices:
        choices = [f"{key}: {join_names(values)}" for key, values in analysis.untried_choices.items()]
        notes.append(f"Never tried, so the study has no evidence on them: {'; '.join(choices)}.")
    return notes


def _list_ranking_notes(analysis: StudyAnalysis) -> list[str]:
    notes = []
    if len(candidates := analysis.best_candidates) > 1 and analysis.has_verdicts:
        is_every_row = len(candidates) == len(analysis.ranking)
        notes.append(
            "Any row may be the best." if is_every_row else f"May be the best: {join_quoted_row_titles(candidates)}."
        )
    if analysis.compares_by_difference:
        notes.append(
            "Rows have unequal seeds. Δ is over the seeds that a row shares with the reference, so it can differ from "
            "the difference of the two means."
        )
    return notes


def _list_progress_notes(analysis: StudyAnalysis) -> list[str]:
    study, notes = analysis.study, []
    if not study.complete:
        concluded_count = sum(trial.outcome.status.is_concluded for trial in analysis.trials)
        notes.append(f"The study is not finished: {concluded_count} of {len(analysis.trials)} trials have ended.")
    if study.under_way:
        notes.append(describe_remaining_work(study.under_way))
    return notes


def _list_selection_bias_notes(analysis: StudyAnalysis) -> list[str]:
    study, notes = analysis.study, []
    if study.is_demo:
        notes.append("This is the demo, a tiny network on generated vehicles: its results do not apply to real data.")
    source = study.selection or study
    if source.split == "test" and source.dataset == study.scored_dataset:
        notes.append("Rows were selected on the test split, which biases the recommended row's score upwards.")
    if study.design == "optimize" and not study.selection:
        notes.append(
            "The recommendation is based on confirmation seeds only. Scores on the search seed select the rows to "
            "confirm, and are not comparable with confirmed means."
            if analysis.has_confirmation
            else "No row has been confirmed on new seeds, so selection biases the best score upwards."
        )
    return notes


def _list_device_version_and_query_notes(analysis: StudyAnalysis) -> list[str]:
    outcomes = [trial.outcome for trial in analysis.trials if trial.outcome.status is TrialState.FINISHED]
    notes = []
    if len(devices := {device for outcome in outcomes for device in outcome.devices}) > 1:
        notes.append(f"Trials ran on different devices: {', '.join(sorted(devices))}.")
    if versions := list_differing_versions(outcomes):
        notes.append(f"Trials ran on different library versions: {', '.join(versions)}.")
    if outcomes and outcomes[0].unmatched:
        notes.append(describe_unmatched_queries(outcomes[0].unmatched))
    return notes


def list_final_training_sentences(study: StudyRecord) -> list[str]:
    """Return a sentence for each recorded final training."""
    sentences = []
    for training in study.final_trainings:
        subject = f"“{training.row}”" if training.row else "a recipe that is no longer a row of this study"
        subject += f", edited ({training.edits})" if training.edits and training.row else ""
        scores = ", ".join(f"{training.scores[name]:.2f} {name}" for name in SCORE_NAMES if name in training.scores)
        sentences.append(
            f"Final training of {subject}, seed {training.seed}: {scores or 'no scores'} on the test split of "
            f"{training.dataset}, {PROTOCOL}."
        )
    return sentences


def describe_remaining_work(remaining_work: RemainingWork) -> str:
    duration = f", about {format_duration(remaining_work.seconds_left)}" if remaining_work.seconds_left else ""
    return f"Remaining in this run: at most {format_count(remaining_work.epochs_left, 'epoch')}{duration}."


def format_verdict(analysis: StudyAnalysis, summary: ConfigSummary) -> str:
    """Return the row's verdict against the reference, or the reason that it has none."""
    if not summary.is_finished:
        state_counts = Counter(trial.outcome.status for trial in summary.trials)
        fraction = f"{state_counts[summary.status]} of {len(summary.trials)} " if len(state_counts) > 1 else ""
        return f"{fraction}{summary.status.display_name}"
    if summary is analysis.reference:
        return "reference"
    if not summary.is_ranked:
        return "not confirmed"
    return (summary.difference and summary.difference.verdict) or "no verdict"


def format_difference_label(analysis: StudyAnalysis) -> str:
    return f"Δ {analysis.study.objective}" + " (shared seeds)" * analysis.has_unequal_seeds


def format_search_score_label(analysis: StudyAnalysis) -> str:
    """Return the label for `analysis.search_scores`, which exclude confirmation seeds."""
    return analysis.study.objective + " (search seed)" * analysis.has_confirmation


def describe_named_choices(analysis: StudyAnalysis) -> str:
    """Return the values of the choices that the space names, such as "placement: one = conv4_6."."""
    descriptions: dict[str, dict[str, str]] = {}
    for row in (summary.row for summary in analysis.table_rows):
        labels_in_name = dict(part.split("=", 1) for part in row.name.removeprefix("+ ").split(", ") if "=" in part)
        for key in (key for key in row.settings if key in row.export):
            setting, value = row.settings[key], row.export[key]
            # `settings` holds a number itself, so the label of a named number appears only in the row's name.
            label = setting if isinstance(setting, str) else labels_in_name.get(key, format_value(value))
            if label != format_value(value) and not label.startswith(f"{format_value(value)} ("):
                items = value if isinstance(value, list | tuple) else [value]
                descriptions.setdefault(key, {})[label] = ", ".join(map(format_value, items)) or "none"
        for key, choices in analysis.study.bundles.items():
            if fixed_values := choices.get(row.settings.get(key, "")):
                text = ", ".join(f"{name} {format_value(value)}" for name, value in fixed_values.items())
                descriptions.setdefault(key, {})[row.settings[key]] = text
    return " ".join(
        f"{key}: {'; '.join(f'{label} = {text}' for label, text in texts.items())}."
        for key, texts in descriptions.items()
    )
