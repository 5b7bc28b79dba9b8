"""The learning rate as a pure function of recipe and epoch, so that checkpoints need no scheduler state."""

import math

from mdfe.recipe import Recipe

SCHEDULE_KEYS = ("lr", "warmup_epochs", "warmup_per_step", "schedule", "milestones", "lr_decay", "epochs")
WARMUP_START_FACTOR = 0.01
EVALUATION_INTERVAL = 5
EVALUATION_DELAY_AFTER_DECAY = 2  # Most of the score's gain from a decay occurs within this many epochs.


def compute_learning_rates(recipe: Recipe) -> list[float]:
    """Return the learning rate at the start of each epoch, the first at index 0."""
    warmup_epochs, decay_epochs = recipe.warmup_epochs, recipe.decay_epochs
    learning_rates, base_rate = [], recipe.lr
    for index in range(recipe.epochs):
        if index in decay_epochs:
            base_rate *= recipe.lr_decay
        if index < warmup_epochs:
            rate = base_rate * _compute_warmup_factor(index, warmup_epochs)
        elif recipe.schedule == "cosine":
            rate = base_rate * (1 + math.cos(math.pi * (index - warmup_epochs) / (recipe.epochs - warmup_epochs))) / 2
        else:
            rate = base_rate
        learning_rates.append(rate)
    return learning_rates


def compute_warmup_rate_increases(recipe: Recipe) -> list[float]:
    """Return how much the learning rate rises within each epoch. It is 0 except in a warm-up with `warmup_per_step`."""
    increases, warmup_epochs = [0.0] * recipe.epochs, recipe.warmup_epochs
    for index, rate in enumerate(compute_learning_rates(recipe)[:warmup_epochs] if recipe.warmup_per_step else ()):
        base_rate = rate / _compute_warmup_factor(index, warmup_epochs)
        increases[index] = base_rate * (1 - WARMUP_START_FACTOR) / warmup_epochs
    return increases


def _compute_warmup_factor(completed_epochs: int, warmup_epochs: int) -> float:
    return WARMUP_START_FACTOR + (1 - WARMUP_START_FACTOR) * completed_epochs / warmup_epochs


def get_evaluation_epochs(recipe: Recipe) -> set[int]:
    """Return the multiples of `EVALUATION_INTERVAL`, one epoch after each decay, and the last epoch."""
    after_decays = (epoch + EVALUATION_DELAY_AFTER_DECAY for epoch in recipe.decay_epochs)
    epochs = {*range(EVALUATION_INTERVAL, recipe.epochs, EVALUATION_INTERVAL), *after_decays, recipe.epochs}
    return {epoch for epoch in epochs if epoch <= recipe.epochs}
