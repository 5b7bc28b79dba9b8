import csv
import io
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from mdfe.errors import InputError
from reports.analysis.ranking import analyze_study
from reports.rendering import tables
from reports.rendering.figures import generate_plots
from reports.rendering.latex import render_latex
from reports.schema import parse_table_options
from tests.support.commands import require_programs, write_file
from tests.support.study_records import (
    SPECIAL_CHARACTER_NAMES,
    create_conditional_study,
    create_grid_study,
    create_nla_study,
    create_row,
    create_special_character_study,
    create_study,
    create_two_objective_search,
)


def test_names_are_escaped_in_csv_and_markdown():
    analysis = analyze_study(create_special_character_study())
    cells = [line[0] for line in csv.reader(io.StringIO(tables.render_results_csv(analysis)))]
    assert "'=1+1" in cells
    assert set(SPECIAL_CHARACTER_NAMES) - set(cells) == {"=1+1"}
    lines = tables.render_markdown(tables.build_results_table(analysis)).splitlines()[:9]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert not re.search(r"(?<!\\)<", "".join(lines))


@pytest.mark.slow
@require_programs("pdflatex", "pdftotext")
@pytest.mark.parametrize(
    "study", [create_special_character_study(name="50%_r&d"), create_grid_study(200)], ids=["names", "long"]
)
def test_latex_compiles(study):
    write_file("table.tex", render_latex(tables.build_latex_results_table(analyze_study(study))))
    write_file(
        "paper.tex",
        r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}\input{table}\end{document}",
    )
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, stdin=subprocess.DEVNULL
    )
    text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], check=True, capture_output=True, text=True).stdout
    assert text.count("±") >= 3 * len(study.rows)
    assert len(study.rows) == 200 or "<script>alert(1)</script>" in text


def test_paper_table_has_space_order_bold_maximum_and_verdict_symbols():
    random = np.random.default_rng(0)
    means = {"+ b": 75, "base": 70, "+ a": 60, "+ c": 72}
    positions = {"base": 1, "+ a": 2, "+ b": 3, "+ c": 4}
    rows = [replace(create_row(name, mean, random), place=positions[name]) for name, mean in means.items()]
    text = render_latex(tables.build_latex_results_table(analyze_study(create_study(rows, reference="+ c"))))
    header, *lines = [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line]
    assert header == ["Configuration", "mAP", "mPSO", "Rank1", "Rank5", r"$\Delta$ mAP", "Verdict"]
    assert [line[0] for line in lines] == list(positions)
    assert [line[1].startswith(r"\textbf{") for line in lines] == [False, False, True, False]
    assert [line[-1] for line in lines] == [r"$\downarrow$", r"$\downarrow$", r"$\uparrow$", "ref."]
    assert "over 3 seeds" in text
    assert r"\label{tab:made-up-crops}" in text


def test_table_options_apply_and_named_choices_are_defined_once():
    options = parse_table_options("rank-1, MAP seeds", "Where 100% of blocks go.", "tab:nla")
    analysis = analyze_study(create_nla_study(lambda placement, r: 1, table=options))
    table = tables.build_latex_results_table(analysis)
    assert (table.header, table.label) == (["Configuration", "Rank1", "mAP", "Seeds"], "tab:nla")
    assert r"\caption{Where 100\% of blocks go. " in render_latex(table)
    assert table.caption.count("three = conv3_4, conv4_5, conv4_6") == 1
    assert "r:" not in table.caption


def test_named_number_is_defined_in_the_caption():
    random = np.random.default_rng(0)
    rows = [create_row("lr=0.001", 70, random, lr=1e-3), create_row("lr=slow", 70, random, lr=1e-5)]
    assert tables.build_latex_results_table(analyze_study(create_study(rows))).caption.endswith(" lr: slow = 1e-05.")


def test_reranked_row_is_labelled():
    random = np.random.default_rng(0)
    analysis = analyze_study(
        create_study([create_row("plain", 70, random), create_row("ours", 80, random, rerank=True)], design="rows")
    )
    for table in (tables.build_results_table(analysis, ["mAP"]), tables.build_latex_results_table(analysis)):
        assert [line[0] for line in table.rows] == ["plain", "ours (re-ranked)"]
    assert [line["re_ranked"] for line in csv.DictReader(io.StringIO(tables.render_results_csv(analysis)))] == [
        "False",
        "True",
    ]


def test_every_grid_plot_has_a_legend():
    plots = list(generate_plots(analyze_study(create_nla_study(lambda placement, r: 1)), lambda key, metric: {1: 1.0}))
    assert [plot.name for plot in plots] == ["differences", "factors", "effects", "heat-map", "curves"]
    assert all(plot.figure.legends or plot.figure.axes[0].images[0].colorbar for plot in plots)


def test_latex_caption_is_raw_in_latex_and_absent_from_other_tables():
    raw_caption = r"Gain of $\lambda_1$ over 50\% of~\cite{he2016}"
    options = parse_table_options("", "Plain $x$", "", raw_caption.replace(" over", "\n\n over"))
    analysis = analyze_study(create_nla_study(lambda placement, r: 1, table=options, dataset="my_crops"))
    for table in (tables.build_latex_results_table(analysis), tables.build_effects_table(analysis, for_latex=True)):
        assert rf"\caption{{{raw_caption}. Scores are on the validation split of my\_crops" in render_latex(table)
    markdown = tables.render_markdown(tables.build_results_table(analysis))
    assert (r"Plain \$x\$." in markdown, "cite" in markdown) == (True, False)


@pytest.mark.parametrize(
    ("caption", "message"),
    [
        ("50% better", "comment"),
        (r"\\% better", "comment"),
        (r"\cite{a", "braces"),
        ("}{", "braces"),
        ("$x", "unclosed"),
        ("x\\", "backslash"),
        ("\textbf{x}", "single quotes"),
    ],
)
def test_latex_caption_that_would_break_the_table_is_rejected(caption, message):
    with pytest.raises(InputError, match=message):
        parse_table_options("", "", "", caption)


def test_paused_rows_are_omitted_from_latex_and_named_paused_elsewhere():
    analysis = analyze_study(create_two_objective_search())
    table = tables.build_latex_results_table(analysis)
    assert [cells[0] for cells in table.rows] == ["large", "reference", "medium", "small", "dominated"]
    assert "Omitted: 1 configuration" in table.caption
    assert tables.build_results_table(analysis, ["verdict"]).rows[-1][-1] == "paused"
    assert tables.build_stopped_trials_table(analysis).rows[0][2] == "paused"
    assert "pruned" not in tables.render_results_csv(analysis)


def test_bundles_are_defined_in_the_caption():
    caption = tables.build_latex_results_table(analyze_study(create_conditional_study())).caption
    assert caption.endswith("size: small = image_size 128, padding 5; large = image_size 256, padding 10.")


def test_table_override_applies_until_that_option_is_edited_in_the_space():
    study = create_grid_study(1, table=parse_table_options("mAP", "Space caption", "tab:space"))
    study = replace(study, table_override=study.merge_table_override({"caption": "Override", "label": "tab:new"}))
    study = replace(study, table_override=study.merge_table_override({"columns": ("Rank1",)}))
    assert study.table_options == parse_table_options("Rank1", "Override", "tab:new")
    study = replace(study, table=replace(study.table, caption="Edited"))
    assert study.table_options == parse_table_options("Rank1", "Edited", "tab:new")
    study = replace(study, table_override=study.merge_table_override({"label": ""}))
    assert study.table_options == parse_table_options("Rank1", "Edited", "tab:space")
