"""Training one network: the step, the epoch loop, batches, the learning rate schedule and checkpoints."""
