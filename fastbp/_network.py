"""The network, as users call it."""

from __future__ import annotations  # So that `help` shows the short names of types.

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Route

from . import _arguments
from ._architecture.architecture import (
    ActivationLike,
    Architecture,
    LayerLike,
    LossLike,
)
from ._architecture.description import have_same_layers
from ._backends import Placement
from ._calls.backpropagation import BACKWARD, EVALUATE, GRADIENTS, TRACE
from ._calls.binding import joined, run
from ._calls.gradients import Gradients
from ._calls.predictions import HESSIAN, JACOBIAN, LOGITS, PREDICT
from ._calls.trace import Trace
from ._data import inputs as _inputs
from ._data.observations import ClassWeight, Given
from ._dispatch import Dispatcher
from ._operations import Backend
from ._state import parts
from ._state.drawing import drawn
from ._state.model import Model
from ._state.parameters import NamedViews, Views, by_name
from ._state.snapshots import Snapshot
from ._storage import files, pickles
from ._storage.files import PathLike
from ._to_function import to_function
from ._training import inspection
from ._training.fit import fit, minimize
from ._training.history import History
from ._training.lbfgs import LBFGS
from ._training.optimizers import Adam, Optimizer
from ._training.quasi_newton import QuasiNewton
from ._training.settings import BATCH_SIZE, FitSettings, check_optimizer_and_callback
from ._training.steps import step

_TAKES_MEAN = {"mean": True, "sum": False}


class Network:
    """A dense network.

    Threads may share one: a prediction sees the weights of one whole epoch, and a second trainer
    waits for the first.

    Parameters
    ----------
    layers : sequence of int
        Every width, from the input's to the output's. An entry may be a block instead, such as
        `Scaled`, `Residual` or `Embedding`. The first may be a list of blocks and widths, each of
        which takes the next columns of X.
    activation : str or Activation, or a sequence of them, default "relu"
        One for all the hidden layers, or one for each hidden width and each `Residual`.
    loss : str, CrossEntropy, Huber, Quantile, Loss or RowLoss, default "squared_error"
        The names are "squared_error", "absolute_error", "huber", "quantile", "gaussian",
        "poisson", "logistic" and "cross_entropy".
    output : str or Activation, optional
        The last layer's activation. By default, the one that suits `loss`.
    constants : mapping of str to float, optional
        The first values of unknown numbers that learn, for a `RowLoss` or a `Formula` to read.
    seed : int, optional
        For the initial weights, the shuffles and dropout.
    backend : {"auto", "cupy", "numba", "numpy"} or Backend, default "auto"
        "auto" keeps the parameters on the host, and sends large calls to a GPU if there is one.
    dtype : {"float32", "float64"}, default "float32"
    threads : int, optional
        The most that the numba backend uses, up to the number of cores.
    device : int, optional
        The card that the cupy backend uses. By default, CuPy's current one.
    precision : {"full", "tf32", "bf16"}, default "full"
        The last two ask for a card's tensor cores. Parameters and sums stay in float32.

    Notes
    -----
    X may be any array of real numbers, a list, a data frame, a tensor, a sparse matrix or an array
    on disk. Results are new arrays: CuPy's if X is on a GPU, and otherwise NumPy's. Bad input
    raises `ValueError` or `TypeError`, and leaves the network as it was. A backend ignores a
    keyword that does not apply to it.

    On a CPU, "bf16" rounds the factors of each layer with at least 32 inputs and 32 outputs. It
    needs AMD's Zen 4 or later, or an Arm core with BF16, whose kernels have been compiled but never
    run. Other CPUs compute in full precision, including Intel's and Apple's, which are no quicker
    with these instructions. So do batches of a few dozen rows or fewer, a first layer that skips
    zeros, and `trace`.

    Examples
    --------
    >>> net = fastbp.Network([4, 32, 16, 3], ["relu", "tanh"], "cross_entropy", seed=0)
    >>> net.predict(np.zeros((10, 4))).shape
    (10, 3)
    """

    def __init__(
        self,
        layers: Sequence[LayerLike],
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        loss: LossLike = "squared_error",
        *,
        output: ActivationLike | None = None,
        constants: Mapping[str, float] | None = None,
        seed: int | None = None,
        backend: str | Backend = "auto",
        dtype: DTypeLike = "float32",
        threads: int | None = None,
        device: int | None = None,
        precision: str = "full",
    ) -> None:
        architecture = Architecture.checked(layers, activation, loss, output, dtype, constants)
        architecture.check_whole()
        seed = None if seed is None else _arguments.whole("seed", seed, 0)
        placement = _placement(backend, threads, device, precision)
        self._model = Model(drawn(architecture, seed), placement)

    @classmethod
    def from_arrays(
        cls,
        weights: Sequence[ArrayLike],
        biases: Sequence[ArrayLike],
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        loss: LossLike = "squared_error",
        **options: Any,
    ) -> Self:
        """A network with copies of the given parameters.

        Parameters
        ----------
        weights : sequence of array-like
            Each layer's W, of shape (n_out, n_in).
        biases : sequence of array-like
            Each layer's b, of shape (n_out,).
        activation, loss, **options
            As for `Network`.

        Returns
        -------
        Network
        """
        for name, arrays in (("weights", weights), ("biases", biases)):
            if arrays is None or (isinstance(arrays, Sized) and any(a is None for a in arrays)):
                raise TypeError(
                    f"{name} must be a list with an array for each layer, got {arrays!r:.60}: a "
                    "layer with no bias needs zeros"
                )
        placement = _placement(options.get("backend", "auto"), None, options.get("device"))
        backend = Dispatcher(placement).default
        matrices = [_inputs.matrix(f"weights[{i}]", W, backend) for i, W in enumerate(weights)]
        if not matrices:
            raise ValueError("weights must have at least one array, got none")
        shapes = [W.shape for W in matrices]
        if not _chain(shapes) and _chain([shape[::-1] for shape in shapes]):
            raise ValueError(
                f"weights must each have shape (n_out, n_in), got {shapes}: pass their transposes"
            )
        if (
            len(shapes) == len(biases) == 1
            and np.shape(biases[0]) == shapes[0][1:] != shapes[0][:1]
        ):
            raise ValueError(
                f"weights[0] must have shape (n_out, n_in), got {shapes[0]}: pass its transpose"
            )
        network = cls([matrices[0].shape[1], *map(len, matrices)], activation, loss, **options)
        network.weights, network.biases = matrices, biases
        return network

    def to(
        self,
        backend: str | Backend | None = None,
        *,
        dtype: DTypeLike | None = None,
        **placement: Any,
    ) -> Self:
        """A copy with the state of its training, on another backend or in another dtype if asked.

        Parameters
        ----------
        backend : {"auto", "cupy", "numba", "numpy"} or Backend, optional
        dtype : {"float32", "float64"}, optional
        **placement
            `threads`, `device` or `precision`. Whatever is not given is kept.

        Returns
        -------
        Network
        """
        kept = self._model.placement
        kept = kept._replace(threads=None, device=None) if isinstance(backend, Backend) else kept
        own, *settings = kept._replace(**placement)
        placed = _placement(own if backend is None else backend, *settings)
        return self._of(self._model.snapshot().in_dtype(dtype), placed)

    def save(self, path: PathLike, *, training: bool = True) -> None:
        """Write a safetensors file, atomically. `fastbp.load` opens it, and training can go on.

        A kill or a full disk leaves the old file whole, and the next save clears what the kill
        left. Saving and pickling make the checks that loading makes, so both refuse a network that
        is not finite.

        Parameters
        ----------
        path : str or path-like
            A new file, or a regular one that may be written to.
        training : bool, default True
            Whether to keep the optimizer's state and the schedules' clocks. Without them the file
            is smaller, and more training starts as with `restart=True`.
        """
        files.write(path, self._model.snapshot(training))

    @property
    def layers(self) -> list[LayerLike]:
        """Every width or block, from the input's to the output's."""
        return list(self._model.architecture.arguments[0])

    @property
    def activation(self) -> list[ActivationLike]:
        """One for each hidden layer that has an activation."""
        return list(self._model.architecture.hidden)

    @property
    def output(self) -> ActivationLike:
        """The last layer's activation."""
        return self._model.architecture.output

    @property
    def loss(self) -> LossLike:
        """The loss that a call uses unless it is given another."""
        return self._model.architecture.loss

    @property
    def frozen(self) -> int | list[str]:
        """What does not learn, and has a gradient of zero. 0 undoes it.

        It is a count, for all that is in ``net[:frozen]``, or a list of names from `parameters`.

        Frozen parameters do not change in `fit`, `step` or `minimize`. L2 leaves them out, and the
        backward pass stops above them. Files keep this setting, and a callback may change it. As in
        PyTorch, Adam counts only the steps that a layer has taken, so a thawed layer starts with
        steps of the usual size.
        """
        frozen = self._model.progress.frozen
        return frozen if isinstance(frozen, int) else list(frozen)

    @frozen.setter
    def frozen(self, given: int | Iterable[str]) -> None:
        with self._model.trainer_lock():
            self._model.freeze(self._model.architecture.checked_frozen(given))

    @property
    def backend(self) -> str:
        """Where the parameters live: "cupy", "numba" or "numpy". Under "auto" it is "numba"."""
        return self._backend.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the parameters, and of every result."""
        return self._model.plan.dtype

    @property
    def weights(self) -> list[Array]:
        """Each layer's W, of shape (n_out, n_in). Writing into them changes the network."""
        return Views("weights", self._model.plan.weights(self._model.theta), self._backend)

    @weights.setter
    def weights(self, arrays: Sequence[Any]) -> None:
        self.weights[:] = arrays

    @property
    def biases(self) -> list[Array]:
        """Each layer's b, of shape (n_out,). Writing into them changes the network."""
        return Views("biases", self._model.plan.biases(self._model.theta), self._backend)

    @biases.setter
    def biases(self, arrays: Sequence[Any]) -> None:
        self.biases[:] = arrays

    @property
    def parameters(self) -> dict[str, Array]:
        """All that can learn, by name. Writing into them changes the network.

        The dense layers' come first, as "weights.0", "biases.0" and so on. Blocks' others follow,
        such as "layers.2.gain", and then any constants, such as "constants.nu".

        Given another network's `parameters`, `update` also copies the B of any `Fourier`.
        """
        plan, theta = self._model.plan, self._model.theta
        views = by_name(self.weights, self.biases, plan.others(theta))
        frequencies = {
            name: slot.view(theta)
            for name, slot in plan.slots.items()
            if name.startswith("layers.") and name.endswith(".frequencies")
        }
        return NamedViews(views, frequencies, self._backend)

    def route(self, /, task: str = "gradients", *, rows: int = 256, **settings: Any) -> Route:
        """How a task runs, on arrays on the host.

        Parameters
        ----------
        task : {"gradients", "predict", "fit"}, default "gradients"
        rows : int, default 256
            Of X. Under "auto", the backend depends on it.
        **settings
            Any of the call's `loss`, `inputs`, `optimizer`, `batch_size`, `l2` and `dropout`.

        Returns
        -------
        Route
            Its `name` is "fused" or "per-layer", and its `reason` says why. Under "auto" that
            begins with the backend that takes the call.
        """
        return inspection.route(self._model, task, _arguments.whole("rows", rows, 1), **settings)

    def source(
        self,
        /,
        task: str = "gradients",
        *,
        rows: int = 256,
        step: int | None = None,
        **settings: Any,
    ) -> str:
        """What a task runs, as text: its graph, and the CPU's program or the GPU's kernels.

        Parameters
        ----------
        task, **settings
            As for `route`.
        rows : int, default 256
            In the call or the batch. The CPU's program depends on it.
        step : int, optional
            On the numba backend, give the machine code of this step of the program instead.

        Returns
        -------
        str
        """
        step = None if step is None else _arguments.whole("step", step, 0)
        rows = _arguments.whole("rows", rows, 1)
        return inspection.source(self._model, task, rows, step, **settings)

    def predict(self, X: ArrayLike, *, logits: bool = False, out: Any = None) -> Array:
        """The output layer's A.

        Parameters
        ----------
        X : array-like of shape (m, n_in)
            A frame's columns are matched by name, if the network was fitted on a frame.
        logits : bool, default False
            Whether to give the last layer's Z instead, before its activation.
        out : array of shape (m, n_out), optional
            Where to put the result. It may be anything that slices by rows, as on disk.

        Returns
        -------
        array of shape (m, n_out)
            On a GPU if X is, and otherwise NumPy's.
        """
        return run(self._model, LOGITS if logits else PREDICT, (X,), (out,))

    def jacobian(self, X: ArrayLike) -> Array:
        """The exact first derivatives of `predict` by its input.

        Parameters
        ----------
        X : array-like of shape (m, n_in)

        Returns
        -------
        array of shape (m, n_out, n_in)
            [r, k, i] is ∂a_k/∂x_i at row r.
        """
        return run(self._model, JACOBIAN, (X,), (X,))

    def hessian(self, X: ArrayLike) -> Array:
        """The exact second derivatives of `predict` by its input.

        Parameters
        ----------
        X : array-like of shape (m, n_in)

        Returns
        -------
        array of shape (m, n_out, n_in, n_in)
            [r, k, i, j] is ∂²a_k/∂x_i∂x_j at row r.
        """
        return run(self._model, HESSIAN, (X,), (X,))

    def to_function(self, task: str = "predict") -> Callable[..., Array]:
        """A compiled function of one row, for Python or `numba.njit`, with the weights as of now.

        Parameters
        ----------
        task : {"predict", "jacobian"}, default "predict"

        Returns
        -------
        callable
            `f(x)` takes an array of shape (n_in,), and gives one of (n_out,) or (n_out, n_in).
            x may have any stride, and from Python it may be a list. `f(x, out)` fills and returns
            `out`, which is C-contiguous and of the network's dtype, and may be x itself. If x is
            not finite, or is out of a lookup's range, the result is NaN.

        Notes
        -----
        Threads and `prange` loops may share the function, and it can be pickled for another
        process. To store it, save the network. With `out`, a call from Numba allocates nothing,
        unless the layers need over 64 KiB of scratch memory, which takes thousands of units and is
        too much for a thread's stack.

        A wrong length raises `ValueError`. When compiled code raises, Numba does not free its
        arguments, and inside `prange` it may lose the exception, so check lengths beforehand.
        Compiled code cannot return the function itself to Python.

        Examples
        --------
        >>> f = fastbp.Network([3, 16, 2]).to_function()
        >>> f(np.zeros(3)).shape
        (2,)
        """
        return to_function([self._model], task)

    def evaluate(
        self, X: ArrayLike, y: ArrayLike | None = None, loss: LossLike | None = None
    ) -> Array:
        """Each row's loss L, with no backward pass.

        Parameters
        ----------
        X, y, loss
            As for `gradients`. A `RowLoss` may give any number here, such as a signed residual.

        Returns
        -------
        array of shape (m,)
        """
        return run(self._model, EVALUATE, (X, y), loss=loss)

    def gradients(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        loss: LossLike | None = None,
        l2: float = 0.0,
        reduction: str = "mean",
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
        mask: ArrayLike | None = None,
        inputs: bool = False,
        comm: Any = None,
    ) -> Gradients:
        """The cost J and its gradient.

        Parameters
        ----------
        X : array-like of shape (m, n_in)
        y : array-like of shape (m, n_out), or (m,) for class labels or one output
            A `RowLoss` takes any number of columns, or no y if it reads none.
        loss : str, CrossEntropy, Huber, Quantile, Loss or RowLoss, optional
            Any loss that suits the network's output, in place of its own for this call.
        l2 : float, default 0
            λ, for a penalty of (λ/2) Σ‖W‖². Biases have none.
        reduction : {"mean", "sum"}, default "mean"
            "sum" drops the 1/m, and nothing else.
        sample_weight : array-like of shape (m,), optional
            How many times each row counts.
        class_weight : mapping, Series, sequence or "balanced", optional
            A weight for each label, which multiplies `sample_weight`.
        mask : array-like of bool, like y, optional
            Which targets are known. The others add nothing to the loss, and may be NaN. The mean is
            still over the rows. Cross-entropy, a `RowLoss` and `class_weight` take no mask, since
            they work on whole rows: give a row any finite target and a `sample_weight` of 0.
        inputs : bool, default False
            Whether to give ∂J/∂X too.
        comm : mpi4py communicator, optional
            J is then over the rows of every rank, at the first rank's parameters.

        Returns
        -------
        Gradients
        """
        model, task, arrays = self._model, GRADIENTS[bool(inputs)], (X, y, sample_weight, mask)

        def options() -> tuple[Any, ...]:
            takes_mean = _arguments.choice("reduction", reduction, _TAKES_MEAN)
            return (
                X if inputs else None,
                takes_mean,
                _arguments.non_negative("l2", l2),
                class_weight,
            )

        if comm is None:
            return run(model, task, arrays, options(), loss)
        # No commit may come between, since ranks could not agree to compute a second time.
        with model.trainer_lock(), joined([model], comm) as ranks:
            return run(model, task, arrays, (*options(), ranks), loss, ranks)

    def backward(
        self, X: ArrayLike, dA: ArrayLike, *, inputs: bool = True, loss: float | None = None
    ) -> Gradients:
        """The gradients of any outer loss, from its derivative by this network's output.

        Parameters
        ----------
        X : array-like of shape (m, n_in)
        dA : array-like of shape (m, n_out)
            ∂L/∂A, for the output layer's A.
        inputs : bool, default True
            Whether to give ∂L/∂X too.
        loss : float, optional
            The value of L. `LBFGS` and `BFGS` need it, since their line search compares losses, and
            refuse a result without it.

        Returns
        -------
        Gradients
            Rows are summed, not averaged, and with no `loss` given its `loss` is Σ dA ⊙ A.
        """
        is_number = isinstance(loss, numbers.Real) or getattr(loss, "shape", None) == ()
        if not (loss is None or is_number):
            raise TypeError(
                f"loss must be one number, the value of the outer loss, got {loss!r:.60}"
            )
        gradients = run(self._model, BACKWARD[bool(inputs)], (X, dA), (X if inputs else None,))
        vars(gradients).update({"_lacks_loss": True} if loss is None else {"loss": float(loss)})
        return gradients

    def trace(self, X: ArrayLike, y: ArrayLike | None = None) -> Trace:
        """Every intermediate of backpropagation, computed one operation at a time.

        Parameters
        ----------
        X, y : array-like
            As for `gradients`. With no y there is no D.

        Returns
        -------
        Trace
        """
        return run(self._model, TRACE[y is not None], (X, y), (y is not None,))

    def step(self, gradients: Gradients, optimizer: Optimizer) -> None:
        """Apply one update. The optimizer's state carries on as it does in `fit`.

        Parameters
        ----------
        gradients : Gradients
        optimizer : SGD, Adam, AdamW or SOAP
            For its schedule, each step is an epoch.
        """
        if not isinstance(optimizer, Optimizer):
            hint = ", which needs `minimize`" if isinstance(optimizer, QuasiNewton) else ""
            raise TypeError(
                f"optimizer must be fastbp's SGD, Adam, AdamW or SOAP, got {optimizer!r}{hint}"
            )
        with self._model.trainer_lock():
            step(self._model, gradients, optimizer)

    def minimize(
        self,
        objective: Callable[[], Gradients],
        optimizer: Optimizer | QuasiNewton = LBFGS(),  # noqa: B008
        *,
        steps: int = 1000,
        callback: Callable[[History], object] | None = None,
        progress_bar: bool | None = None,
        restart: bool = False,
    ) -> History:
        """Train in place on an objective of your own. A later call carries on from this one.

        On the numba backend, BLAS has one thread during the call, since its idle threads would spin
        on the same cores.

        Parameters
        ----------
        objective : callable
            It takes no arguments, and returns the `Gradients` at the network's current weights.
            A line search may call it several times in a step, at trial weights, so it must not be
            random. A callback may change it between steps.
        optimizer : SGD, Adam, AdamW, SOAP, LBFGS or BFGS, default LBFGS()
        steps : int, default 1000
            How many updates to make. Each counts as an epoch, and a line search may end sooner.
        callback, progress_bar, restart
            As for `fit`.

        Returns
        -------
        History
        """
        if not callable(objective):
            raise TypeError(f"objective must be a function, got a {type(objective).__name__}")
        check_optimizer_and_callback(optimizer, callback)
        with self._model.trainer_lock():
            return minimize(
                self._model,
                objective,
                optimizer,
                steps=_arguments.whole("steps", steps, 0),
                callback=callback,
                progress_bar=progress_bar,
                restart=restart,
            )

    def assign(self, source: Network, rate: float = 1.0) -> None:
        """Move the parameters towards another network's: θ ← θ + rate (source's θ − θ).

        Parameters
        ----------
        source : Network
            With the same layers, on any backend and in any dtype. Its activations and loss may
            differ, and are not copied.
        rate : float, default 1
            From 0 to 1. The default copies the parameters exactly.
        """
        if not isinstance(source, Network):
            raise TypeError(f"source must be a Network, got a {type(source).__name__}")
        own, theirs = self._model.architecture, source._model.architecture
        wanted, found = (list(dict(each.constants)) for each in (own, theirs))
        if found != wanted:
            raise ValueError(f"source must have the constants {wanted}, got {found}")
        if not have_same_layers(own, theirs) or own.plan.size != theirs.plan.size:
            note = ", made from other data" if repr(source.layers) == repr(self.layers) else ""
            raise ValueError(
                f"source must have the layers {self.layers}, got {source.layers}{note}"
            )
        if (rate := _arguments.non_negative("rate", rate)) > 1:
            raise ValueError(f"rate must be at most 1, got {rate}")
        with self._model.trainer_lock():
            self._model.move_towards(source._model, rate)

    def fit(
        self,
        X: ArrayLike | Iterable[Any],
        y: ArrayLike | None = None,
        *,
        epochs: int = 20,
        batch_size: int | None = BATCH_SIZE,
        optimizer: Optimizer | QuasiNewton = Adam(),  # noqa: B008
        loss: LossLike | None = None,
        l2: float = 0.0,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
        mask: ArrayLike | None = None,
        dropout: float | Sequence[float] = 0.0,
        validation: float | Sequence[ArrayLike] | None = None,
        metric: str | Callable[[Array, Array], float] | None = None,
        patience: int | None = None,
        average: float = 0.0,
        callback: Callable[[History], object] | None = None,
        progress_bar: bool | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        restart: bool = False,
        comm: Any = None,
    ) -> History:
        """Train in place. A later call carries on from this one.

        Parameters
        ----------
        X : array-like of shape (m, n_in), or an iterable of chunks
            Chunks come with no y, and each is (X, y), or up to (X, y, sample_weight, mask). A
            frame's column names are remembered, and later frames are matched by them.
        y : array-like of shape (m, n_out), or (m,) for class labels or one output
        epochs : int, default 20
            Passes over the rows.
        batch_size : int or None, default 256
            None takes one step an epoch. A line search takes no batches.
        optimizer : SGD, Adam, AdamW, SOAP, LBFGS or BFGS, default Adam()
        loss, l2, sample_weight, class_weight, mask
            As for `gradients`.
        shuffle : bool, default True
            Whether each epoch takes the rows in a new order.
        dropout : float or sequence of float, default 0
            One rate for all the hidden layers, or one for each.
        validation : float or tuple, optional
            A share of the rows to hold out, by class for a classifier; or (X, y), or up to
            (X, y, sample_weight, mask), such as (X, y, None, mask). Its loss is recorded after each
            epoch, with class weights but no L2. The seed decides which rows a share holds out, so
            they are the same in every call.
        metric : {"accuracy", "r2"} or callable, optional
            A score such as ``f(y, predictions)``, for which higher is better. It is recorded after
            each epoch, on `validation` if that is given, and otherwise on the training rows. With
            one output, the predictions have y's shape. The built-in scores weigh rows as the loss
            does.
        patience : int, optional
            Stop after so many epochs with no better `metric`, and restore the best weights. The
            loss decides if there is no metric, or a tie.
        average : float, default 0
            A decay such as 0.999. The network then holds a moving average of every step's weights,
            which is what is validated. To train on after editing them, pass `restart=True`.
        callback : callable, optional
            Called with the `History` after each epoch. Only returning True stops the run.
        progress_bar : bool, optional
            By default it shows after two seconds, on a terminal or in a notebook.
        checkpoint : str or path-like, optional
            A file that is saved after each epoch. Repeating the call resumes from it. The
            checkpoint of a different run is refused.
        resume : bool, default False
            Resume from `checkpoint` even if it cannot tell whether this is the same run, as with
            rows that change in each epoch. The error says when this is needed.
        restart : bool, default False
            Forget the optimizer's state and the schedule's clock first.
        comm : mpi4py communicator, optional
            Each rank passes its own rows.

        Returns
        -------
        History

        Raises
        ------
        FloatingPointError
            If training diverges. If the loss is not finite before the first step, the error names
            the loss and the first such row. The network is then as the last whole epoch left it.

        Notes
        -----
        With weights, a batch's loss is divided by its number of rows times the mean weight of all
        the rows. So a row of weight 999 counts as 999 rows would, even if most batches lack one
        like it. Weighted chunks are read once more before the first epoch to find that mean. Only a
        list is sure to be readable twice, so a single epoch over any other iterable uses the mean
        of the rows so far.

        After a fit on a pandas or Polars frame, later frames may have its columns in any order, and
        others beside them, but a missing one is an error. Files keep the names. The columns of a
        frame y are put in order if they have the same names. Arrays go by position, and so do
        frames with only pandas's default numbers.

        Examples
        --------
        >>> X = np.random.default_rng(0).normal(size=(500, 4))
        >>> fastbp.Network([4, 16, 1], seed=0).fit(X, X[:, 0], epochs=3, validation=0.1).reason
        'epochs'
        """
        settings = FitSettings(
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            loss=loss,
            l2=l2,
            shuffle=shuffle,
            class_weight=class_weight,
            dropout=dropout,
            validation=validation,
            metric=metric,
            patience=patience,
            average=average,
            callback=callback,
            progress_bar=progress_bar,
            checkpoint=checkpoint,
            resume=resume,
            restart=restart,
        )
        model, history = self._model, History()
        with model.trainer_lock(), joined([model], comm) as ranks:
            checked = settings.checked(len(model.architecture.hidden))
            given = Given(X, y, sample_weight, mask)
            fit([model], [checked], given, [history], ranks=ranks)
        return history

    def __getitem__(self, index: slice) -> Self:
        """A copy of a run of layers, as a network of its own.

        Parameters
        ----------
        index : slice
            Of ``layers[1:]``. So ``net[:2]`` ends with the second layer after the input, its
            activation included, and ``net[2:]`` takes what that gives.

        Returns
        -------
        Network
            If it ends before the output, its output is its last layer's activation, and its loss is
            the squared error. If it starts after the input, it cannot have a `Formula` that reads
            `row.x`, and a `RowLoss` that reads `row.x` or a derivative is replaced by the squared
            error, or with softmax by cross-entropy.
        """
        model = self._model
        start, stop = parts.bounds(index, len(self.layers) - 1)
        return self._of(parts.part(model.snapshot(), start, stop), model.placement)

    # Slices alone do not make it a sequence.
    __iter__ = None

    def __repr__(self) -> str:
        layers, hidden, loss, output, dtype, constants = self._model.architecture.arguments
        named = f"constants={constants}, " if constants else ""
        return (
            f"Network({layers}, activation={hidden}, loss={loss!r}, output={output!r}, "
            f"{named}backend={self.backend!r}, dtype={dtype!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state_of(self._model)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._model = pickles.model_from(stored)

    def __copy__(self) -> Self:
        return self.to()

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    @classmethod
    def _of(cls, snapshot: Snapshot, placement: Placement) -> Self:
        network = object.__new__(cls)
        network._model = Model(snapshot, placement)
        return network

    @property
    def _backend(self) -> ArrayBackend:
        return self._model.backend


def _placement(
    backend: str | Backend, threads: Any, device: Any, precision: Any = "full"
) -> Placement:
    """A `Backend` brings its own threads and device, unless others are given."""
    if not isinstance(backend, Backend):
        return Placement(backend, threads, device, precision)
    name, own_threads, own_device, _ = backend._placement
    return Placement(
        name, threads or own_threads, own_device if device is None else device, precision
    )


def _chain(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether each W of shape (n_out, n_in) takes what the one before it gives."""
    return all(before[0] == after[1] for before, after in itertools.pairwise(shapes))
