"""A device type and its native precision. Planning uses this module, so it must not import torch."""

from dataclasses import dataclass

from mdfe.errors import InputError
from mdfe.recipe import Recipe

MAX_SINGLE_THREAD_IMAGE_SIZE = 32  # Up to this size, two trials on one core each outperform one trial on two.


@dataclass(frozen=True)
class Hardware:
    """A device type, and the precision that `auto` resolves to on it."""

    device: str
    precision: str

    def resolve_precision(self, recipe: Recipe) -> str:
        return self.precision if recipe.precision == "auto" else recipe.precision

    def get_thread_count(self, recipe: Recipe, available_thread_count: int) -> int:
        """Return the thread count. It affects CPU rounding, so it depends on the recipe and not on the current load."""
        is_small = recipe.width * recipe.input_size.area**0.5 <= MAX_SINGLE_THREAD_IMAGE_SIZE
        return 1 if self.device == "cuda" or is_small else available_thread_count

    def require_precision(self, precision: str) -> None:
        """Raise `InputError` if the device does not support `precision`; there is no fallback."""
        if (self.device, precision) == ("cpu", "float16"):
            raise InputError("precision: float16 needs a GPU; use auto, bfloat16 or float32")
        if (self.device, self.precision, precision) == ("cuda", "float16", "bfloat16"):
            raise InputError("precision: this GPU has no bfloat16; on it, or on mixed GPUs, --set precision=float16")
