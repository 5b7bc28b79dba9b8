"""Schedulers decide what to train next. They receive results through hooks, return suggestions, and do no I/O."""
