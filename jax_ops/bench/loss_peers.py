"""The loss and its gradients in PyTorch: under `torch.compile`, and by Liger."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _with_gradients(loss: Function) -> Function:
    import torch

    def step(x: Any, weight: Any, labels: Any) -> Any:
        leaves = x.requires_grad_(), weight.requires_grad_()
        return torch.autograd.grad(loss(*leaves, labels.long()), leaves)

    return step


def _compiled() -> Function:
    import torch

    def loss(x: Any, weight: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy((x @ weight.T).float(), labels)

    torch.compiler.reset()
    return _with_gradients(torch.compile(loss, dynamic=False))


def _liger() -> Function:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return _with_gradients(liger_fused_linear_cross_entropy)


PEERS = {"torch.compile": _compiled, "Liger": _liger}
