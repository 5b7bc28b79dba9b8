"""The results, effects and stopped-trials tables, and their Markdown and CSV renderings."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mdfe.cli.formatting import format_count
from mdfe.io.csv_file import format_csv
from reports.analysis.confidence_intervals import Difference
from reports.analysis.config_summary import ConfigSummary
from reports.analysis.ranking import StudyAnalysis
from reports.rendering.methodology import format_hours_label
from reports.rendering.summary_text import (
    describe_named_choices,
    describe_protocol,
    describe_selection_split,
    format_difference_label,
    format_search_score_label,
    format_verdict,
)
from reports.schema import METRICS, PROTOCOL, TrialState, format_value

PAPER_COLUMNS = (*METRICS, "Rank5", "difference", "verdict", "published")
# Without `time`, which depends on the device's other load. `table.columns` can select it.
FULL_COLUMNS = (*METRICS, "Rank5", "seeds", "difference", "verdict", "parameters", "flops", "hours", "published")
VERDICT_SYMBOLS = {"better": "↑", "worse": "↓", "equal": "≈", "unsettled": "?", "reference": "ref.", "no verdict": ""}

CellFormatter = Callable[..., str]  # Takes a `ConfigSummary`.


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]  # Per column.
    caption: str
    bold_cells: frozenset[tuple[int, int]] = frozenset()  # (Row index, column index).
    label: str = ""
    latex_caption: str = ""  # Precedes `caption` in LaTeX, and is not escaped.
    column_groups: tuple[str, ...] = ()  # Per column: the heading that it shares with its neighbours, or "".

    @property
    def group_spans(self) -> list[tuple[str, int]]:
        """The heading and the column count of each group."""
        return [(heading, len(list(columns))) for heading, columns in itertools.groupby(self.column_groups)]

    def merge_groups_into_header(self, template: str) -> list[str]:
        """Return `header` for a format with one header row. `template` has the fields `group` and `heading`."""
        pairs = itertools.zip_longest(self.column_groups, self.header)
        return [template.format(group=group, heading=heading) if group else heading for group, heading in pairs]


def build_results_table(
    analysis: StudyAnalysis, columns: Sequence[str] = FULL_COLUMNS, *, for_latex: bool = False
) -> Table:
    """Return a row for each of `analysis.table_rows`.

    With `for_latex`, verdicts are `VERDICT_SYMBOLS`, and paused rows, which have no final score, are omitted.
    """
    study = analysis.study
    summaries = [summary for summary in analysis.table_rows if not (for_latex and _is_paused(summary))]
    formatters: dict[str, CellFormatter] = {"Configuration": lambda summary: summary.title}
    if selection := study.selection:
        source = selection.split + f", {selection.dataset}" * (selection.dataset != study.scored_dataset)
        heading = f"{study.objective} ({source})"
        formatters[heading] = lambda summary: _format_number(selection.scores.get(summary.row.name))
    if search_scores := _get_search_scores(analysis):
        formatters[format_search_score_label(analysis)] = lambda summary: _format_number(search_scores.get(summary))
    for column in columns:
        formatters |= _create_column_formatters(analysis, column, for_latex)
    bold_cells = set()
    for column_index, heading in enumerate(formatters):
        # Rounded as printed, so that equal printed values are all bold.
        means = {
            row: round(mean, 2) for row in analysis.compared_rows if (mean := row.compute_mean(heading)) is not None
        }
        if len(means) > 1:
            max_mean = max(means.values())
            bold_cells |= {(index, column_index) for index, row in enumerate(summaries) if means.get(row) == max_mean}
    return Table(
        list(formatters),
        [[format_cell(summary) for format_cell in formatters.values()] for summary in summaries],
        [heading not in ("Configuration", "Verdict") for heading in formatters],
        f"{_format_caption_opening(analysis, for_latex)} {describe_result_columns(analysis, columns, for_latex)}",
        frozenset(bold_cells),
        _get_latex_label(analysis),
        _get_latex_caption(analysis),
    )


def _is_paused(summary: ConfigSummary) -> bool:
    return summary.status is TrialState.PAUSED and not summary.finished_outcomes


def build_latex_results_table(analysis: StudyAnalysis) -> Table:
    """Return the table for `table.tex`. By default it has a seeds column only if the rows' seed counts differ."""
    seed_columns = ["seeds"] if len(_collect_seed_counts(analysis)) > 1 else []
    columns = analysis.study.table_options.columns or (*PAPER_COLUMNS, *seed_columns)
    return build_results_table(analysis, columns, for_latex=True)


def _get_search_scores(analysis: StudyAnalysis) -> dict[ConfigSummary, float]:
    """Return the scores that get their own column, because the other score columns hold confirmation seeds."""
    return dict(analysis.search_scores) if analysis.has_confirmation else {}


def _create_column_formatters(analysis: StudyAnalysis, column: str, for_latex: bool) -> dict[str, CellFormatter]:
    """Return the formatters for one of `TABLE_COLUMNS`, by heading."""
    match column:
        case "seeds":
            return {"Seeds": lambda summary: str(len(summary.finished_outcomes)) if summary.is_ranked else ""}
        case "difference":
            return {format_difference_label(analysis): lambda summary: format_difference(summary.difference)}
        case "verdict":
            return {"Verdict": lambda summary: _format_verdict_cell(format_verdict(analysis, summary), for_latex)}
        case "parameters":
            return {"Params (M)": lambda summary: _format_cost(summary.get_cost("parameters") / 1e6, ".2f")}
        case "flops":
            return {"GFLOPs": lambda summary: _format_cost(summary.get_cost("flops") / 1e9)}
        case "time":
            return {"ms/image": lambda summary: _format_cost(1000 * summary.get_cost("image_seconds"))}
        case "hours":
            return {format_hours_label(analysis): lambda summary: _format_cost(_sum_hours(summary))}
        case "published":
            return {
                f"Published {metric}": lambda summary, metric=metric: _format_number(summary.row.published.get(metric))
                for metric in analysis.published_metrics
            }
    return {column: lambda summary: format_score(summary, column)}


def _format_verdict_cell(verdict: str, for_latex: bool) -> str:
    return VERDICT_SYMBOLS.get(verdict, verdict) if for_latex else verdict


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _format_cost(value: float, format_spec: str = ".3g") -> str:
    return format(value, format_spec) if value else ""


def format_score(summary: ConfigSummary, metric: str) -> str:
    """Return "mean ± SD"; in parentheses if a seed did not finish, and empty if the row has only a search score."""
    if not summary.is_ranked:
        return ""
    std = summary.compute_std(metric)
    text = _format_number(summary.compute_mean(metric)) + ("" if std is None else f" ± {std:.2f}")
    return f"({text})" if text and not summary.is_finished else text


def format_difference(difference: Difference | None) -> str:
    if difference is None:
        return ""
    interval = difference.interval
    return f"{difference.mean:+.2f}" + (f" [{interval[0]:+.2f}, {interval[1]:+.2f}]" if interval else "")


def _sum_hours(summary: ConfigSummary) -> float:
    return sum(trial.outcome.hours for trial in summary.row.trials)


def _collect_seed_counts(analysis: StudyAnalysis) -> set[int]:
    return {len(summary.finished_outcomes) for summary in analysis.table_rows if summary.is_ranked} - {0}


def _get_latex_label(analysis: StudyAnalysis) -> str:
    return analysis.study.table_options.label or format_latex_label(analysis.study.title)


def format_latex_label(title: str) -> str:
    return "tab:" + "-".join(re.findall("[A-Za-z0-9]+", title))


def _get_latex_caption(analysis: StudyAnalysis) -> str:
    return ensure_terminal_punctuation(analysis.study.table_options.latex_caption)


def ensure_terminal_punctuation(text: str) -> str:
    return text + "." * bool(text and not text.rstrip("}\"”'’").endswith((".", "!", "?", ":", "。")))


def _format_caption_opening(analysis: StudyAnalysis, for_latex: bool) -> str:
    study, options = analysis.study, analysis.study.table_options
    subject = f"Scores are on the {study.split} split of {study.scored_dataset}, {PROTOCOL}."
    if not (for_latex and options.latex_caption):
        default_subject = f"{study.title}, {describe_protocol(study)}."
        subject = f"{ensure_terminal_punctuation(options.caption)} {subject}" if options.caption else default_subject
    subject += f" The recommended row was selected on {describe_selection_split(analysis)}." * bool(study.selection)
    return subject + " Demo results, not real data." * study.is_demo


def _format_verdict_legend(analysis: StudyAnalysis, for_latex: bool) -> str:
    margin = f"to within {analysis.study.tolerance:g} {analysis.study.objective}"
    return f"↑ better, ↓ worse, ≈ equal {margin}, ? unsettled." if for_latex else f"“Equal” is {margin}."


def describe_result_columns(analysis: StudyAnalysis, columns: Sequence[str], for_latex: bool) -> str:
    """Return the sentences of a results caption that explain the values in `columns`."""
    seed_counts = _collect_seed_counts(analysis)
    seed_noun = "confirmation seed" if analysis.has_confirmation else "seed"
    seeds = format_count(min(seed_counts), seed_noun) if len(seed_counts) == 1 else f"{seed_noun}s"
    scores = f"Scores of one {seed_noun}" if seed_counts == {1} else f"Mean ± standard deviation over {seeds}"
    sentences = [f"{scores}, in percent; the highest in bold."]
    if _get_search_scores(analysis):
        sentences.append("The search seed, which selected the rows to confirm, has its own column and is not ranked.")
    if any(row.is_ranked and row.finished_outcomes and not row.is_finished for row in analysis.table_rows):
        sentences.append("Scores in parentheses lack a seed that did not finish, and are not ranked.")
    if for_latex and (paused_count := sum(map(_is_paused, analysis.table_rows))):
        sentences.append(f"Omitted: {format_count(paused_count, 'configuration')} that the search paused.")
    if "time" in columns:
        sentences.append("Times per image were measured while other trials may have shared the device.")
    if {"difference", "verdict"} & set(columns):
        sentences.append(
            f"Differences are from “{analysis.reference.title}”"
            + ", over the seeds that both rows share" * analysis.has_unequal_seeds
            + ", with simultaneous paired 95% confidence intervals" * analysis.has_verdicts
            + "."
        )
        if analysis.has_verdicts and "verdict" in columns:
            sentences.append(_format_verdict_legend(analysis, for_latex))
    return " ".join(filter(None, [*sentences, describe_named_choices(analysis)]))


def build_effects_table(analysis: StudyAnalysis, *, for_latex: bool = False) -> Table:
    rows = [
        [
            factor.key,
            format_value(effect.value),
            format_value(factor.baseline),
            str(effect.pair_count),
            format_difference(effect.difference),
            _format_verdict_cell(effect.difference.verdict or "no verdict", for_latex),
        ]
        for factor in analysis.factors
        if factor.is_averaged
        for effect in factor.effects
    ]
    interactions = dict.fromkeys(
        " and ".join(sorted((factor.key, key))) for factor in analysis.factors for key in factor.interacts_with
    )
    caption = (
        f"{_format_caption_opening(analysis, for_latex)} Each value's effect, averaged over the pairs of rows that "
        "differ only in that factor, with simultaneous paired 95% confidence intervals. "
        f"{_format_verdict_legend(analysis, for_latex)}"
    )
    caption += "".join(f" The factors {keys} interact." for keys in interactions)
    parent_keys = dict.fromkeys(key for summary in analysis.compared_rows for key in summary.row.conditions.values())
    caption += "".join(f" The effect of {key} is also averaged over the keys that it sets." for key in parent_keys)
    caption += " Averages include re-ranked rows." * any(summary.is_reranked for summary in analysis.compared_rows)
    header = ["Factor", "Value", "Against", "Pairs", format_difference_label(analysis), "Verdict"]
    is_numeric = [False, False, False, True, True, False]
    return Table(
        header,
        rows,
        is_numeric,
        caption,
        label=f"{_get_latex_label(analysis)}-effects",
        latex_caption=_get_latex_caption(analysis),
    )


def build_pareto_table(analysis: StudyAnalysis) -> Table:
    """Return the Pareto front in ascending cost. It has no rows unless the study has a cost objective."""
    objective, cost = analysis.study.objective, analysis.pareto_cost
    formatters: dict[str, CellFormatter] = {"Configuration": lambda summary: summary.title}
    formatters["FLOPs" if cost == "flops" else "Parameters"] = lambda summary: f"{summary.get_cost(cost):,}"
    if analysis.pareto_uses_search_seed:
        formatters[format_search_score_label(analysis)] = lambda row: _format_number(analysis.pareto_scores[row])
    for column in (objective, "difference", "verdict"):
        formatters |= _create_column_formatters(analysis, column, for_latex=False)
    front = analysis.pareto_front if analysis.study.cost_objective and not analysis.study.selection else []
    return Table(
        list(formatters),
        [[format_cell(summary) for format_cell in formatters.values()] for summary in front],
        [heading not in ("Configuration", "Verdict") for heading in formatters],
        f"The Pareto front of {objective} and {cost}. For the best row within a limit: search.export --max-{cost} N",
    )


def build_stopped_trials_table(analysis: StudyAnalysis) -> Table:
    rows = [
        [summary.title, str(trial.seed), state.display_name, str(trial.outcome.epoch), trial.outcome.cause]
        for state in (TrialState.FAILED, TrialState.DIVERGED, TrialState.PAUSED)
        for summary in analysis.table_rows
        for trial in summary.row.trials
        if trial.outcome.status is state
    ]
    header = ["Configuration", "Seed", "Status", "Epoch", "Cause"]
    return Table(header, rows, [False, True, False, True, False], "Trials that did not reach their last epoch.")


def render_results_csv(*analyses: StudyAnalysis) -> str:
    """Return the results with one plain value per cell, and a column per varied key.

    Several `analyses` must be the `--score-on` studies of one source study. The column `dataset` distinguishes them.
    """
    keys = list(dict.fromkeys(key for row in analyses[0].study.rows for key in row.settings))
    rows = []
    for analysis in analyses:
        pareto_front, search_scores = set(analysis.pareto_front), _get_search_scores(analysis)
        rows += [
            _list_csv_cells(analysis, summary, keys, summary in pareto_front, search_scores.get(summary))
            for summary in analysis.table_rows
        ]
    return format_csv([[heading for heading, _ in rows[0]], *([value for _, value in cells] for cells in rows)])


def _list_csv_cells(
    analysis: StudyAnalysis, summary: ConfigSummary, keys: list[str], is_on_front: bool, search_score: float | None
) -> list[tuple[str, object]]:
    """Return (heading, value) pairs. New columns are appended, because programs may read columns by index."""
    study, row, difference = analysis.study, summary.row, summary.difference
    low, high = (difference and difference.interval) or (None, None)

    def list_score_cells(metric: str) -> list[tuple[str, object]]:
        mean, std = summary.compute_mean(metric), summary.compute_std(metric)
        return [(metric, _round_score(mean)), (f"{metric}_sd", _round_score(std))]

    cells: list[tuple[str, object]] = [
        ("configuration", row.name),
        *((key, row.settings.get(key)) for key in keys),
        *(cell for metric in METRICS for cell in list_score_cells(metric)),
        ("seeds", len(summary.finished_outcomes)),
        ("difference", _round_score(difference.mean if difference else None)),
        ("low", _round_score(low)),
        ("high", _round_score(high)),
        ("verdict", format_verdict(analysis, summary)),
        ("ties_with_best", summary.is_best_candidate),
        ("parameters", summary.get_cost("parameters") or None),
        ("hours", round(_sum_hours(summary), 5)),
        *((f"published_{metric}", row.published.get(metric)) for metric in analysis.published_metrics),
        ("dataset", study.scored_dataset),
        ("split", study.split),
        *list_score_cells("Rank5"),
        ("re_ranked", summary.is_reranked),
        ("flops", summary.get_cost("flops") or None),
        ("seconds_per_image", summary.get_cost("image_seconds") or None),
        ("pareto", is_on_front),
    ]
    if selection := study.selection:
        cells.append((f"{selection.split}_{study.objective}", _round_score(selection.scores.get(row.name))))
    cells.append(("recommended", summary is analysis.winner))
    cells.append(("confirming_seeds", analysis.has_confirmation and summary.is_ranked))
    cells.append(("protocol", PROTOCOL))
    if analysis.has_confirmation:
        cells.append((f"search_seed_{study.objective}", _round_score(search_score)))
    return cells


def _round_score(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def render_markdown(table: Table) -> str:
    alignments = ["---:" if is_numeric else "---" for is_numeric in table.is_numeric]
    header, *rows = (
        [escape_markdown(cell) for cell in cells]
        for cells in (table.merge_groups_into_header("{heading} ({group})"), *table.rows)
    )
    for row_index, column_index in table.bold_cells:
        rows[row_index][column_index] = f"**{rows[row_index][column_index]}**"
    lines = [f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows)]
    return "\n".join([*lines, "", escape_markdown(table.caption), ""])
