"""Hyperparameter and ablation search: what to train, and where."""

from search.api import run_study
from search.loading import load_study

__all__ = ["load_study", "run_study"]
