"""L-BFGS, as in chapter 7 of Nocedal and Wright's "Numerical Optimization"."""

from dataclasses import dataclass

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._state.model import InPlace
from .._state.progress import Progress
from .line_search import Point
from .quasi_newton import Curvature, QuasiNewton
from .threads import scipy_blas


@dataclass(frozen=True)
class LBFGS(QuasiNewton):
    """A quasi-Newton method on all the rows at once. Each epoch is one iteration.

    An iteration is one strong Wolfe line search. In float32 that treats costs within 0.1% as equal,
    so the loss can rise by that much. The run ends early at the `tolerance`, or if not even
    steepest descent can lower the cost: `History.reason` says which. What it has learned of the
    curvature belongs to the network, so a later call carries on.

    Parameters
    ----------
    memory : int, default 10
        How many past steps shape the next. Each takes about 24 bytes for each parameter.
    tolerance : float, default 1e-5
        Stop once no element of the gradient is larger.
    max_evaluations : int, optional
        Start no iteration after so many gradients in one call.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> fastbp.Network([3, 1], seed=0).fit(X, X[:, 0], optimizer=fastbp.LBFGS()).reason
    'converged'
    """

    memory: int = 10
    tolerance: float = 1e-5
    max_evaluations: int | None = None

    kind = "lbfgs"

    def __post_init__(self) -> None:
        super().__post_init__()
        _arguments.whole("memory", self.memory, 1)

    def _curvature(self, plan: Plan, progress: Progress) -> Curvature:
        return _Pairs(progress.pairs[-self.memory :], self.memory)


class _Pairs(Curvature):
    """The last steps S and changes of gradient Y, each with a row for each step.

    Each loop of the usual two-loop recursion is a triangular solve with R, the upper triangle of
    S Yᵀ. So a product takes a few calls of BLAS, however long the memory is.
    """

    def __init__(self, pairs: tuple[Array, ...], memory: int) -> None:
        self._memory, self._R = memory, np.zeros((0, 0))
        self._buffer, self._stop = np.zeros((0, 2, 0)), 0
        self._views: tuple[Array, ...] = ()
        """Of the buffer's last rows. No row is written twice, so older progress stays whole."""
        for s, y in pairs:
            self._append(s, y)

    def times(self, gradient: Array) -> AnyArray:
        if not self._views:
            return gradient
        R, (S, Y), dtrsv = self._R, self._rows(), scipy_blas().dtrsv
        alphas = dtrsv(R, S @ gradient)
        result = (gradient - alphas @ Y) * (R[-1, -1] / (Y[-1] @ Y[-1]))
        result += dtrsv(R, R.diagonal() * alphas - Y @ result, trans=1) @ S
        # Old steps would move a parameter that the user's objective has stopped training.
        result[gradient == 0] = 0
        return result

    def learn(self, progress: Progress, s: Array, y: Array, end: Point) -> tuple[Progress, InPlace]:
        self._append(s, y)
        return progress._replace(pairs=self._views), ()

    def _rows(self) -> Array:
        return self._buffer[self._stop - len(self._views) : self._stop].swapaxes(0, 1)

    def _append(self, s: Array, y: Array) -> None:
        dropped = int(len(self._views) == self._memory)
        kept = self._views[dropped:]
        if self._stop == len(self._buffer):
            self._buffer, self._stop = np.empty((len(kept) * 3 // 2 + 2, 2, len(s))), len(kept)
            for row, pair in zip(self._buffer, kept, strict=False):
                row[...] = pair
            kept = tuple(self._buffer[: len(kept)])
        self._buffer[self._stop] = s, y
        self._views, self._stop = (*kept, self._buffer[self._stop]), self._stop + 1
        R = np.zeros((len(self._views),) * 2, order="F")
        R[:-1, :-1] = self._R[dropped:, dropped:]
        # One dot product for each element, so that its bits do not depend on the other rows.
        R[:, -1] = np.vecdot(self._rows()[0], y)
        self._R = R
