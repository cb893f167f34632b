"""fastbp's fused passes as one step of autograd, and the test of whether a call can use them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch._C._nn import flatten_dense_tensors, unflatten_dense_tensors
from torch.autograd import forward_ad

from fastbp_kernels.graph.plan import Plan

from ._formulas import Tensor
from ._kernels import DeviceKernels
from ._operations import as_function

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def is_plain(*tensors: Tensor) -> bool:
    """Whether these are just numbers in memory, and no tool needs to see the operations on them.

    Each of PyTorch's tracers and transforms would miss work that is done outside PyTorch.
    """
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
    ) and _PLAIN.issuperset(map(type, tensors))


class FusedPasses(torch.autograd.Function):  # type: ignore[misc]
    """It keeps no activations. Its backward pass repeats the forward pass, a tile at a time."""

    @staticmethod
    def forward(
        context: Any,
        kernels: DeviceKernels,
        on_higher_order: Callable[[Sequence[Tensor]], None],
        X: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        context.save_for_backward(X, *tensors)
        theta = flatten_dense_tensors(list(tensors))
        context.kept = kernels, on_higher_order, theta
        return kernels.predict(theta, X)

    @staticmethod
    def backward(context: Any, dA: Tensor) -> tuple[Tensor, ...]:
        (kernels, on_higher_order, theta), (X, *tensors) = context.kept, context.saved_tensors
        wanted = context.needs_input_grad[2:]
        if torch.is_grad_enabled() or not is_plain(dA) or is_legacy_batchedtensor(dA):
            on_higher_order(tensors)
            return None, None, *_by_autograd(kernels.plan, [X, *tensors], dA, wanted)
        gradient, dX = kernels.gradients(theta, X, dA.to_dense(), inputs=wanted[0])
        return None, None, dX, *unflatten_dense_tensors(gradient, tensors)


fused_passes = super(torch.autograd.Function, FusedPasses).apply
"""`FusedPasses.apply` without its search for transforms, which `is_plain` has ruled out."""


def _by_autograd(
    plan: Plan, operands: Sequence[Tensor], dA: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """The gradients on PyTorch's own operations, which can be batched or differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dA.device.type, enabled=False):
        # Through views, since X may itself have come from these parameters.
        views = [operand.view_as(operand) for operand in operands]
        A = as_function(plan)(*views)
    chosen = list(itertools.compress(views, wanted))
    gradients = iter(torch.autograd.grad(A, chosen, dA, create_graph=again, allow_unused=True))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
