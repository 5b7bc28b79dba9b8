"""Studies, trials and the execution plan."""
