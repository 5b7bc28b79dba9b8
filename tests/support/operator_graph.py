"""A CPU equivalent of a CUDA graph: a replay runs no Python of the step, and every tensor keeps its address."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.nonzero.default,
    torch.ops.aten.masked_select.default,
)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self, records):
        super().__init__()
        self.records = records

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in HOST_READS:
            raise RuntimeError(f"{operator} reads a tensor on the host during capture")
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view:
            self.records.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result


def capture_operator_graph(function):
    """Has the interface of `capture_cuda_graph`."""
    records = []
    function()
    with OperatorRecorder(records):
        function()

    @torch.no_grad()
    def replay():
        for operator, args, kwargs, static_outputs in records:
            for static_output, output in zip(static_outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(output) and output is not static_output:
                    static_output.copy_(output)

    return replay
