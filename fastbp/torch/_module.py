"""An `nn.Module` that runs on fastbp's kernels where they pay, and else on PyTorch's own."""

import keyword
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from fastbp_kernels.graph.slots import Role, Slot

from .._adapting import (
    ActivationLike,
    Architecture,
    LayerLike,
    initial_parameters,
    refuse_out_of_range,
)
from ._formulas import Tensor
from ._fused import fused_passes, is_plain
from ._kernels import DeviceKernels, fewest_rows, kernels_for
from ._operations import as_function, ordered_slots


class MLP(nn.Module):  # type: ignore[misc]
    """Dense layers that behave as `nn.Linear` layers do, and are quicker on narrow networks.

    Parameters
    ----------
    layers : sequence of int or blocks
        As for `Network`.
    activation : str or Activation, or a sequence of them, default "relu"
        One for all the hidden layers, or one for each.
    output : str or Activation, default "identity"
        The last layer's activation.
    constants : mapping of str to float, optional
        The first values of numbers that learn, for a `Formula` to read.
    device, dtype : optional
        Of the parameters, as for `nn.Linear`.

    Attributes
    ----------
    weights, biases : nn.ParameterList
        Each dense layer's W, of shape (n_out, n_in), and its b. Blocks' own parameters have the
        names that `Network.parameters` gives them, and their fixed numbers are buffers.

    Examples
    --------
    >>> import torch
    >>> fastbp.torch.MLP([8, 32, 2], "tanh")(torch.zeros(5, 8)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        layers: Sequence[LayerLike],
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        output: ActivationLike = "identity",
        *,
        constants: Mapping[str, float] | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        loss = "cross_entropy" if output == "softmax" else "squared_error"
        architecture = Architecture.checked(layers, activation, loss, output, "float64", constants)
        *self._description, _, self._constants = architecture.arguments
        for name in self._constants:
            if keyword.iskeyword(name) or hasattr(nn.Module(), name):
                raise ValueError(f"a module cannot have a parameter {name!r}: rename the constant")
        self._derive(architecture)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for slot in self._plan.slots.values():
            self._register(slot, torch.empty(slot.shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new initial values, as a `Network` does, from PyTorch's random numbers."""
        tensors = self._tensors()
        if all(tensor.is_meta for tensor in tensors):
            return
        random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        theta = initial_parameters(self._plan, random)
        with torch.no_grad():
            for slot, tensor in zip(ordered_slots(self._plan), tensors, strict=True):
                tensor.copy_(torch.from_numpy(slot.view(theta)))

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        """The last layer's activations.

        Parameters
        ----------
        X : Tensor of shape (..., n_in)

        Returns
        -------
        Tensor of shape (..., n_out)
        """
        # Pruning puts a hook on the module that holds a weight. Those are lists here, which are
        # never called, so their hooks must be run by hand.
        for holder in self._modules.values():
            for hook in holder._forward_pre_hooks.values():
                hook(holder, (X,))
        tensors = self._tensors()
        if isinstance(X, fx.Proxy) or torch.jit.is_tracing() or X.is_nested:
            return self._function(X, *tensors)
        if X.shape[-1:] != (self._n_in,):
            raise ValueError(f"X must have shape (..., {self._n_in}), got {tuple(X.shape)}")
        if self._has_lookups and is_plain(X) and X.is_cpu and X.layout is torch.strided:
            # On a card or in a traced graph there is no such check, and a bad row gives NaN.
            refuse_out_of_range(self._plan, X.detach().reshape(-1, self._n_in).double().numpy())
        # The compiler is tested first, or it would specialise on the number of rows.
        if torch.compiler.is_compiling() or X.numel() < self._fewest_elements:
            return self._function(X, *tensors)
        if (kernels := self._kernels(X, tensors)) is None:
            return self._function(X, *tensors)
        if X.ndim == 2:
            return fused_passes(kernels, self._on_higher_order, X, *tensors)
        A = fused_passes(kernels, self._on_higher_order, X.reshape(-1, self._n_in), *tensors)
        return A.view(*X.shape[:-1], A.shape[1])

    def extra_repr(self) -> str:
        """The layers and their activations, for the module's repr."""
        layers, hidden, _, output = self._description
        return f"{layers}, activation={hidden}, output={output!r}"

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles this in the module's place. It has the same parameters."""
        return fx.symbolic_trace(self)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_plan", "_n_in", "_fewest_elements", "_has_lookups", "_function", "_paths"
        return {name: v for name, v in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_has_higher_order" not in state:  # Version 0.1 had all parameters in one storage.
            for parameter in self.parameters():
                parameter.data = parameter.data.clone()
        layers, hidden, loss, output = self._description
        constants = state.get("_constants")
        self._derive(Architecture.checked(layers, hidden, loss, output, "float64", constants))

    def _derive(self, architecture: Architecture) -> None:
        self._plan = plan = architecture.plan
        self._n_in, self._function = plan.n_in, as_function(plan)
        self._has_lookups = bool(plan.lookups)
        self._fewest_elements = fewest_rows(plan) * plan.n_in
        self._paths = [
            (path, name) for *path, name in (s.name.split(".") for s in ordered_slots(plan))
        ]
        self._has_higher_order = False

    def _register(self, slot: Slot, tensor: Tensor) -> None:
        """Register a tensor under its slot's dotted name, adding modules as they are needed."""
        holder, (*path, name) = self, slot.name.split(".")
        for step in path:
            if not hasattr(holder, step):
                holder.add_module(step, nn.Module())
            holder = getattr(holder, step)
        if isinstance(holder, nn.ParameterList):
            holder.append(tensor)
        elif slot.role == Role.FIXED:
            holder.register_buffer(name, tensor)
        else:
            holder.register_parameter(name, nn.Parameter(tensor))

    def _tensors(self) -> list[Tensor]:
        """A tensor for each slot. They are not kept, since PyTorch's tools swap them."""
        tensors = []
        for path, name in self._paths:
            holder = self
            for step in path:
                holder = holder._modules[step]
            parameter = holder._parameters.get(name)  # Several times quicker than `getattr`.
            tensors.append(getattr(holder, name) if parameter is None else parameter)
        return tensors

    def _kernels(self, X: Tensor, tensors: Sequence[Tensor]) -> DeviceKernels | None:
        """The fused passes, if they can serve this call and would be quicker."""
        if not is_plain(X, *tensors) or X.layout is not torch.strided:
            return None
        dtype = X.dtype
        kernels = kernels_for(self._plan, dtype, X.device, torch.get_num_threads())
        learning = [tensor.requires_grad for tensor in tensors]
        trains = torch.is_grad_enabled() and (X.requires_grad or any(learning))
        if kernels is None or not kernels.pays(trains):
            return None
        # PyTorch spares the work on frozen layers, and a higher derivative needs its own graph.
        if trains and (learning != kernels.learns or self._has_higher_order):
            return None
        fitting = [tensor.shape for tensor in tensors if tensor.dtype is dtype]
        return kernels if fitting == kernels.shapes and tensors[0].device == X.device else None

    def _on_higher_order(self, saved: Sequence[Tensor]) -> None:
        """A backward pass has needed PyTorch's operations, so later steps start on those."""
        # A checkpoint gives back other tensors, and must repeat its forward pass the same way.
        if all(map(operator.is_, saved, self._tensors())):
            self._has_higher_order = True
