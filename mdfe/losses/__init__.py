"""The losses, one per file. All take features [B, D] and integer labels [B]."""

from mdfe.losses.wrt import wrt_loss

__all__ = ["wrt_loss"]
