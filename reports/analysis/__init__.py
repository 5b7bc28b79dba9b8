"""Statistics over a study record: confidence intervals, factor effects, the ranking and the recommendation."""
