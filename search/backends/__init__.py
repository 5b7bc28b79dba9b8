"""Compute backends: the local machine, a Ray cluster and Slurm."""
