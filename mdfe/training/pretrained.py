"""Loading the initial weights, verified against their identifier in the training's fingerprint."""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from mdfe.errors import InputError
from mdfe.fingerprint.keys import identify_initial_weights
from mdfe.io.tensor_file import deserialize_tensors
from mdfe.models.weights import load_initial_weights, resolve_weights_path
from mdfe.recipe import Recipe
from mdfe.training.checkpoint import WeightsFile

_MIN_FILTER_COSINE = 0.5  # Unrelated filters have a cosine near 0.


def fetch_weights(recipe: Recipe) -> WeightsFile:
    return WeightsFile(identify_initial_weights(recipe), resolve_weights_path(recipe))


def load_initial_tensors(recipe: Recipe, weights: WeightsFile | None) -> dict[str, Tensor]:
    if weights is None:
        raise InputError(f"pretrained: the weights of {recipe.backbone} did not reach this worker")
    # Verify the hash before and after loading, because the file may be replaced at any time.
    weights.read_verified_bytes()
    tensors = load_initial_weights(weights.path, recipe)
    weights.read_verified_bytes()
    return tensors


def is_derived_from_pretrained(recipe: Recipe, checkpoint: bytes) -> bool:
    """Whether the checkpoint's first convolution is correlated with that of the recipe's initial weights."""
    initial_tensors = load_initial_weights(resolve_weights_path(recipe), recipe)
    name, initial_filters = next((name, tensor) for name, tensor in initial_tensors.items() if tensor.ndim == 4)
    trained_filters = deserialize_tensors(checkpoint)[0][f"network.backbone.{name}"]
    return float(cosine_similarity(initial_filters.flatten(), trained_filters.flatten(), dim=0)) > _MIN_FILTER_COSINE
