"""Outputs of a study analysis: the HTML report, tables, figures, terminal text, JSON and exported recipes."""
