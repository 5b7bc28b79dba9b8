"""Benchmarks that compare this project with stock Ray Tune, Optuna and PyTorch in one run."""
