"""`design: optimize`: multi-fidelity Bayesian optimisation, followed by confirmation on new seeds."""
