"""The report of a study: a self-contained HTML page, and its tables and figures as separate files."""

import base64
import hashlib
import io
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdfe.components.plugins import encode_source
from mdfe.io.csv_file import format_csv
from reports.analysis.ranking import StudyAnalysis
from reports.rendering import methodology, summary_text, tables
from reports.rendering.advice import format_advice
from reports.rendering.latex import render_latex
from reports.schema import Provenance, RemainingWork, SourceFile

if TYPE_CHECKING:
    from reports.rendering.plotting import CurveReader, Plot

PAGE_FILENAME = "index.html"
FIGURE_FORMATS = ("png", "pdf")
PNG_DPI = 160
_TIME_FORMAT = "%Y-%m-%d %H:%M %Z"
_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


def render_report(analysis: StudyAnalysis, get_curve: CurveReader, stamp: str) -> dict[str, bytes]:
    """Return the content of each file of the report, by file name. `stamp` identifies the report's inputs."""
    from reports.rendering.figures import generate_plots

    study = analysis.study
    # PDFs take half of the rendering time, and a running study's figures are not final.
    plots, files = render_figures(generate_plots(analysis, get_curve), ["png"] if study.under_way else FIGURE_FORMATS)
    results_table, effects_table = tables.build_results_table(analysis), tables.build_effects_table(analysis)
    pareto_table, stopped_table = tables.build_pareto_table(analysis), tables.build_stopped_trials_table(analysis)
    headline, findings = summary_text.format_headline(analysis), summary_text.list_factor_findings(analysis)
    final_results = summary_text.list_final_training_sentences(study)
    advice, notes = format_advice(analysis), summary_text.list_result_caveats(analysis)

    columns = study.table_options.columns
    markdown_tables = [tables.build_results_table(analysis, columns) if columns else results_table]
    markdown_tables += [table for table in (effects_table, pareto_table, stopped_table) if table.rows]
    paragraphs = [f"{tables.escape_markdown(text)}\n" for text in (headline, *findings, *final_results, advice, *notes)]
    table_files = {
        "table.md": "\n".join([*paragraphs, *map(tables.render_markdown, markdown_tables)]),
        "table.csv": tables.render_results_csv(analysis),
        "table.tex": render_latex(tables.build_latex_results_table(analysis)),
    }
    if effects_table.rows:
        table_files["effects.tex"] = render_latex(tables.build_effects_table(analysis, for_latex=True))
    if stopped_table.rows:
        table_files["stopped.csv"] = format_csv([stopped_table.header, *stopped_table.rows])
    files |= {name: text.encode() for name, text in table_files.items()}

    page = render_page(
        "report.html",
        files,
        analysis=analysis,
        title=study.title,
        protocol=summary_text.describe_protocol(study),
        headline=headline,
        findings=findings,
        final_results=final_results,
        advice=advice,
        notes=notes,
        results_table=results_table,
        effects_table=effects_table,
        pareto_table=pareto_table,
        stopped_table=stopped_table,
        table_files=table_files,
        plots=plots,
        methodology=methodology.describe_methodology(analysis),
        source_files=_encode_source_files(study.provenance),
        training_versions=methodology.describe_training_versions(analysis),
        stamp=stamp,
        heartbeat=_build_heartbeat_template_values(study.under_way),
    )
    return files | {PAGE_FILENAME: page}


def render_page(template_name: str, files: Mapping[str, bytes], **values: Any) -> bytes:
    """Render a template. It embeds `files` as data URIs, so that the page works without its directory."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.get_template(template_name)
    return template.render(files=files, written_at=time.strftime(_TIME_FORMAT), **values).encode()


def render_figures(
    plots: Iterable[Plot], file_formats: Sequence[str] = FIGURE_FORMATS
) -> tuple[list[Plot], dict[str, bytes]]:
    """Return the plots, and their files by name. `plots` must be lazy: a figure reads the style when it is created."""
    import matplotlib

    from reports.rendering.plotting import MATPLOTLIB_STYLE

    rendered_plots, files = [], {}
    with matplotlib.rc_context(MATPLOTLIB_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for plot in plots:
            for file_format in file_formats:
                plot.figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=PNG_DPI)
                plot.figure.set_layout_engine("none")  # Layout dominates the run time, and need not be repeated.
                files[f"{plot.name}.{file_format}"] = buffer.getvalue()
            rendered_plots.append(plot)
    return rendered_plots, files


def _encode_source_files(provenance: Provenance | None) -> dict[SourceFile, bytes]:
    if not provenance:
        return {}
    contents = {provenance.space: provenance.space.text.encode()}
    if provenance.parts:
        contents[provenance.parts] = encode_source(provenance.parts.text)
    return contents


def _build_heartbeat_template_values(remaining_work: RemainingWork | None) -> dict[str, Any] | None:
    """Return the template values with which the page detects that its run has stopped rewriting it."""
    if not remaining_work or not remaining_work.expires_at:
        return None
    script = (_TEMPLATE_DIRECTORY / "expiry.js").read_text()
    return {
        "expires_at": remaining_work.expires_at,
        "expiry_time": time.strftime(_TIME_FORMAT, time.localtime(remaining_work.expires_at)),
        "remaining_work": summary_text.describe_remaining_work(remaining_work),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
