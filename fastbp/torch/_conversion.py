"""Between a network and an `nn.Sequential`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import Ensemble, Network
from .._adapting import LossLike, parameters_of, plan_of
from ._operations import MODULES
from ._sequential import as_sequential

_LOSSES = {"sigmoid": "logistic", "softmax": "cross_entropy", "exp": "poisson"}


def from_module(sequential: nn.Sequential, loss: LossLike | None = None, **options: Any) -> Network:
    """A network with copies of a module's parameters.

    Parameters
    ----------
    sequential : nn.Sequential
        Of `nn.Linear` layers and activations. The error names any layer that fastbp cannot express.
        `nn.Dropout` is accepted only in `eval()` mode, since fastbp's dropout is a keyword of
        `fit`.
    loss : str or a loss, optional
        By default, the one that suits the last layer. A module that ends in logits takes the
        output of the loss that is given.
    **options
        As for `Network`.

    Returns
    -------
    Network

    Examples
    --------
    >>> from torch import nn
    >>> fastbp.torch.from_module(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))).layers
    [3, 8, 2]
    """
    linears: list[nn.Linear] = []
    names: list[str] = []
    for place, layer in _layers(sequential, ""):
        refusal = f"fastbp cannot express layer {place}, {layer!r}"
        if type(layer) is nn.Linear:
            if layer.bias is None or any(layer.weight is other.weight for other in linears):
                raise ValueError(f"{refusal}: each Linear needs a bias, and weights of its own")
            linears.append(layer)
            names.append("identity")
        elif type(layer) is nn.Dropout and layer.training:
            raise ValueError(f"{refusal}: call eval() on the module, and pass dropout= to fit")
        elif type(layer) not in (nn.Identity, nn.Dropout):
            name = next((name for name in MODULES if _is(layer, name)), None)
            if name is None:
                raise ValueError(refusal)
            if names[-1:] != ["identity"]:
                raise ValueError(f"{refusal}: an activation must follow a Linear")
            names[-1] = name
    if not linears:
        raise ValueError("the module must have a Linear layer, got none")
    *hidden, output = names
    defaults = {"dtype": "float64" if linears[0].weight.dtype == torch.float64 else "float32"}
    if output != "identity":
        defaults["output"] = output
    weights, biases = (
        [getattr(linear, name).detach().cpu().double() for linear in linears]
        for name in ("weight", "bias")
    )
    loss = loss or _LOSSES.get(output, "squared_error")
    return Network.from_arrays(weights, biases, hidden, loss, **defaults | options)


def to_module(network: Network) -> nn.Sequential:
    """A module of PyTorch's own operations that gives what `predict` does.

    Parameters
    ----------
    network : Network

    Returns
    -------
    nn.Sequential
        On the CPU, with copies of the parameters. What PyTorch has no layer for, such as a
        `Residual` or a custom activation, is a `torch.fx.GraphModule` in it.

    Examples
    --------
    >>> fastbp.torch.to_module(fastbp.Network([3, 8, 2]))[0]
    Linear(in_features=3, out_features=8, bias=True)
    """
    if not isinstance(network, Network):
        hint = ": convert each of its members" if isinstance(network, Ensemble) else ""
        raise TypeError(f"network must be a Network, got {type(network).__name__}{hint}")
    return as_sequential(plan_of(network), parameters_of(network))


def _layers(module: nn.Module, place: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module) is not nn.Sequential:
        if not place:
            raise TypeError(f"the module must be an nn.Sequential, got {type(module).__name__}")
        yield place.lstrip("."), module
        return
    for i, child in enumerate(module):
        yield from _layers(child, f"{place}.{i}")


def _is(layer: nn.Module, name: str) -> bool:
    kind, settings = MODULES[name]
    if type(layer) is nn.Softmax and layer.dim in (1, None):
        settings = {}
    return type(layer) is kind and all(getattr(layer, k) == v for k, v in settings.items())
