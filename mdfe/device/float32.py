"""IEEE float32 arithmetic, whatever precision flags the process has set in torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch


def force_ieee_float32(device_type: str) -> AbstractContextManager[None]:
    """Return a context that disables TF32 on a GPU, and oneDNN's reduced-precision float32 modes on a CPU."""
    mkldnn: Any = torch.backends.mkldnn
    return disable_tf32() if device_type == "cuda" else _force_ieee_precision(mkldnn.conv, mkldnn.matmul)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, in which NVIDIA GPUs since Ampere round float32 operands to a 10-bit mantissa.

    torch has legacy flags and `fp32_precision`. Reading a legacy flag raises `RuntimeError` once the two disagree, so
    the legacy flags are set too unless the program has already made them disagree.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    operators = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, mkldnn.matmul
    with ExitStack() as stack:
        legacy_cudnn, legacy_matmul = False, "highest"
        with suppress(RuntimeError):
            legacy_cudnn = cudnn.allow_tf32
        with suppress(RuntimeError):
            legacy_matmul = torch.get_float32_matmul_precision()
        stack.enter_context(_force_ieee_precision(*operators))
        if legacy_cudnn:
            cudnn.allow_tf32 = False
            stack.callback(setattr, cudnn, "allow_tf32", True)
        if legacy_matmul != "highest":
            torch.set_float32_matmul_precision("highest")
            stack.callback(torch.set_float32_matmul_precision, legacy_matmul)
        with _force_ieee_precision(
            *operators
        ):  # Clearing a legacy flag makes its operators inherit the global setting.
            yield


@contextmanager
def _force_ieee_precision(*operators: Any) -> Iterator[None]:
    previous_precisions = [operator.fp32_precision for operator in operators]
    for operator in operators:
        if operator.fp32_precision not in ("ieee", "none"):
            operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operator, precision in zip(operators, previous_precisions, strict=True):
            if operator.fp32_precision != precision:
                operator.fp32_precision = "none"  # Inherits from the backend's setting, as it may have before.
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision
