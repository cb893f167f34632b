"""Export to ONNX."""

from pathlib import Path
from typing import Any, Protocol, cast

from .. import Ensemble, Network
from .._adapting import PathLike, write_atomically
from ._graphs import mean_graph, model_of, network_graph, refuse_too_large

__all__ = ["export"]


class MLPEstimator(Protocol):
    @property
    def network_(self) -> Network: ...


class TabularEstimator(Protocol):
    def _onnx_graph(self) -> Any: ...


def export(network: Network | Ensemble | MLPEstimator | TabularEstimator, path: PathLike) -> None:
    """Write a model from "X" to "A", for any number of rows, that gives what `predict` does.

    Parameters
    ----------
    network : Network, Ensemble, or one of `fastbp.sklearn`'s estimators
        A classifier gives what `predict_proba` does, or with two classes its second column.
        A tabular estimator is written with its preparation. Unless all its columns are numbers, it
        has an input for each column in place of "X". One that reads dates, words, or numbers in
        several forms is refused.
    path : str or path-like
        It is written atomically.

    Notes
    -----
    The model uses opset 17, or 18 with a `HashGrid`. It takes a dense X, in float64 if an
    `Embedding` has over 2²⁴ categories. It cannot raise, so a row that is out of a lookup's range
    gives NaN. In float64, gelu is only as exact as in float32, because ONNX Runtime has no float64
    `Erf`.

    A tabular estimator's model has these inputs and outputs, and no error bars:

    - If every column is a number, the input is one float64 matrix "X". Otherwise each column has an
      input of shape (rows, 1) under its name: float64 for a number, and strings for the others. A
      gap is NaN or "".
    - A category matches as `fit` saw it, without the spaces around it, or in lower, upper or title
      case. Any other spelling counts as new.
    - The output "A" is float64. A classifier of several targets has "A.0", "A.1" and so on. If a
      column has an output's name, that name gains an underscore.

    Examples
    --------
    >>> fastbp.onnx.export(fastbp.Network([3, 16, 2]), "network.onnx")
    """
    write_atomically(Path(path), model_of(_graph(network)).SerializeToString())


def _graph(model: object) -> Any:
    # The class is asked, so that an estimator that is not fitted can raise its own error.
    if hasattr(type(model), "_onnx_graph"):
        return cast(TabularEstimator, model)._onnx_graph()
    if hasattr(type(model), "network_"):
        model = cast(MLPEstimator, model).network_
    if isinstance(model, Ensemble):
        refuse_too_large(members := model._exported())
        return mean_graph(members)
    if isinstance(model, Network):
        refuse_too_large([model])
        return network_graph(model)
    raise TypeError(
        f"network must be a Network, an Ensemble or one of fastbp's estimators, got a "
        f"{type(model).__name__}: for a pipeline, use skl2onnx.to_onnx"
    )
