"""Tables as LaTeX that pdfLaTeX compiles with only booktabs, for any characters in row names."""

import unicodedata
from collections.abc import Iterable

from reports.rendering.tables import Table

MAX_ROWS_PER_PAGE = 35  # A longer table uses longtable.

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-"},  # After \\ they are parsed as options; -- is a dash.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "“": "``",
    "”": "''",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "≈": r"$\approx$",
    "Δ": r"$\Delta$",
    **{
        letter: f"$\\{name}$"
        for letter, name in zip("αβγλθφ", ("alpha", "beta", "gamma", "lambda", "theta", "phi"), strict=True)
    },
}


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    # pdfLaTeX supports only Latin letters with accents, and of those not the ogonek (U+0328).
    decomposed = unicodedata.normalize("NFD", character)
    is_latin = decomposed[0].isascii() and ord(character) < 0x180 and "\u0328" not in decomposed
    return character if is_latin or character in "ßøØæÆœŒłŁ–—" else f"{{[}}U+{ord(character):04X}{{]}}"


def escape_latex(text: str) -> str:
    return "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _format_cell(table: Table, row_index: int, column_index: int) -> str:
    text = escape_latex(table.rows[row_index][column_index])
    text = text.replace("{-}", "$-$") if table.is_numeric[column_index] else text
    return f"\\textbf{{{text}}}" if (row_index, column_index) in table.bold_cells else text


def _format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_group_header(table: Table) -> list[str]:
    cells, rules, end = [], [], 0
    for heading, column_count in table.group_spans:
        start, end = end + 1, end + column_count
        cells.append(f"\\multicolumn{{{column_count}}}{{c}}{{{escape_latex(heading)}}}")
        rules += [f"\\cmidrule(lr){{{start}-{end}}}"] if heading else []
    return [_format_latex_row(cells), "".join(rules)] if cells else []


def render_latex(table: Table) -> str:
    column_spec = "".join("r" if is_numeric else "l" for is_numeric in table.is_numeric)
    caption_text = f"{table.latex_caption} {escape_latex(table.caption)}".lstrip()
    caption = f"\\caption{{{caption_text}}}\\label{{{table.label}}}"
    head = [r"\toprule", *_format_group_header(table), _format_latex_row(map(escape_latex, table.header)), r"\midrule"]
    body = [
        _format_latex_row(_format_cell(table, row_index, column_index) for column_index in range(len(cells)))
        for row_index, cells in enumerate(table.rows)
    ]
    body.append(r"\bottomrule")
    if len(table.rows) > MAX_ROWS_PER_PAGE:
        lines = [r"% Needs \usepackage{booktabs,longtable}", r"{\tiny\setlength{\tabcolsep}{2pt}"]
        lines += [f"\\begin{{longtable}}{{p{{0.2\\linewidth}}{column_spec[1:]}}}", caption + r" \\"]
        lines += [*head, r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}}"]
    else:
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table*}"]
        lines += [r"\centering\scriptsize\setlength{\tabcolsep}{3pt}", caption]
        lines += [f"\\begin{{tabular}}{{{column_spec}}}", *head, *body, r"\end{tabular}", r"\end{table*}"]
    return "\n".join(lines) + "\n"
