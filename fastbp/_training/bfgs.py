"""The self-scaled Broyden method of Al-Baali, as Urbán, Stefanou and Pons (2025) apply it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.graph.plan import Plan

from .._state.model import InPlace
from .._state.progress import InverseHessian, Progress
from .line_search import Point
from .quasi_newton import Curvature, QuasiNewton
from .threads import scipy_blas

MOST_PARAMETERS = 20_000
"""Their matrix takes 1.6 GB."""

LARGEST_CHANGE = 1e200
"""Of an element of the triangle in one step. No number of such steps can overflow it."""


@dataclass(frozen=True)
class BFGS(QuasiNewton):
    """A quasi-Newton method with a dense, self-scaled matrix, for small networks and many digits.

    This is the self-scaled Broyden method of Urbán, Stefanou and Pons (2025). It works wherever
    `LBFGS` does, and on smooth problems reaches a far smaller error in the same time. For P
    parameters that learn it keeps 4 P² bytes, so P may be at most 20,000. Use it with
    ``dtype="float64"``.

    Parameters
    ----------
    tolerance : float, default 0
        Stop once no element of the gradient is larger.
    max_evaluations : int, optional
        Start no iteration after so many gradients in one call.

    Examples
    --------
    >>> net, X = fastbp.Network([1, 8, 1], "tanh", seed=0, dtype="float64"), np.c_[0:1:50j]
    >>> net.fit(X, X**2, optimizer=fastbp.BFGS(), epochs=100).loss[-1] < 1e-8
    True
    """

    tolerance: float = 0.0
    max_evaluations: int | None = None

    kind = "bfgs"

    def _curvature(self, plan: Plan, progress: Progress) -> Curvature:
        if (count := sum(slot.size for slot in plan.learning.values())) > MOST_PARAMETERS:
            raise ValueError(
                f"BFGS takes at most {MOST_PARAMETERS:,} parameters that learn, got {count:,}, "
                f"whose matrix would need {4e-9 * count**2:,.1f} GB: use LBFGS"
            )
        return _DenseCurvature(plan, progress)


class _DenseCurvature(Curvature):
    """H is a number times a packed triangle, so that rescaling it takes no pass over memory.

    The progress's one pair is H g and g for the latest gradient g, which saves a second product.
    """

    def __init__(self, plan: Plan, progress: Progress) -> None:
        learns = np.zeros(plan.size, bool)
        for slot in plan.learning.values():
            learns[slot.start : slot.stop] = True
        places = plan.by_rows(np.arange(plan.size))
        self._places = places[learns[places]]
        """In the flat vector, of H's rows, which are in the order that a file has."""
        self._H, self._pairs = progress.inverse_hessian, progress.pairs

    def times(self, gradient: Array) -> AnyArray:
        if self._pairs and (self._pairs[0][1] == gradient).all():
            self._latest = self._pairs[0]
        else:
            self._latest = np.stack([self._product(gradient), gradient])
        return self._latest[0]

    @np.errstate(all="ignore")
    def learn(self, progress: Progress, s: Array, y: Array, end: Point) -> tuple[Progress, InPlace]:
        """H ← (H − Hy Hyᵀ / yᵀHy + φ yᵀHy v vᵀ) / τ + s sᵀ / sᵀy, with v = s / sᵀy − Hy / yᵀHy."""
        (Hg, g), new_g, sy = self._latest, end.gradient, s @ y
        if self._H is None:
            # The identity, in the units of the first step.
            self._H = InverseHessian(_identity(len(self._places)), sy / (y @ y))
            Hg = self._product(g)
        new_Hg = self._product(new_g)
        Hy = new_Hg - Hg
        yHy, (triangle, scale) = y @ Hy, self._H
        # The step is a multiple of H g, which gives sᵀH⁻¹s with no inverse.
        tau, phi = _scaling_and_mix((s @ g) ** 2 / (g @ Hg) / sy, yHy / sy, len(self._places))

        # Multiplied out, τ H gains a Hy Hyᵀ + u sᵀ + s uᵀ.
        a, u = (phi - 1) / yHy, s * (0.5 * (phi * yHy / sy + tau) / sy) - Hy * (phi / sy)
        new_Hg = (new_Hg + Hy * (a * (Hy @ new_g)) + u * (s @ new_g) + s * (u @ new_g)) / tau
        u, s, a, Hy = u[self._places] / scale, s[self._places], a / scale, Hy[self._places]
        change = abs(u).max() * abs(s).max() + abs(a) * abs(Hy).max() ** 2
        is_in_range = change < LARGEST_CHANGE and 0 < scale / tau < math.inf
        if not (yHy > 0 and is_in_range and np.isfinite(new_Hg).all()):
            # Rounding has spoiled H, as it does where the cost falls towards 0 for ever.
            self._H, self._pairs = None, ()
            return progress.without_curvature(), ()
        self._H, self._pairs = InverseHessian(triangle, scale / tau), (np.stack([new_Hg, new_g]),)
        return progress._replace(inverse_hessian=self._H, pairs=self._pairs), (
            partial(scipy_blas().dspr2, len(s), 1.0, u, s, triangle, overwrite_ap=True),
            partial(scipy_blas().dspr, len(s), a, Hy, triangle, overwrite_ap=True),
        )

    def _product(self, vector: Array) -> Array:
        result, own = np.zeros_like(vector), vector[self._places]
        if self._H:
            own = scipy_blas().dspmv(len(own), self._H.scale, self._H.triangle, own)
        result[self._places] = own
        return result


def _identity(size: int) -> Array:
    """Its upper triangle, column by column."""
    triangle = np.zeros(size * (size + 1) // 2)
    triangle[np.cumsum(np.arange(1, size + 1)) - 1] = 1
    return triangle


def _scaling_and_mix(b: float, h: float, size: int) -> tuple[float, float]:
    """τ and φ, from b = sᵀH⁻¹s / sᵀy and h = yᵀHy / sᵀy. With φ = 1 the update is BFGS's."""
    tau, a = min(1, 1 / b), b * h - 1
    if a <= 1e-12 or size == 1:
        return tau, 1.0
    # This is h (1 − √(a / (1 + a))), in a form that does not cancel for a large a.
    rho = min(1, h / ((1 + a) * (1 + math.sqrt(a / (1 + a)))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = max(rho, 1 + theta * a)
    root = sigma ** (1 / (1 - size))
    tau = min(tau * root, sigma) if theta <= 0 else tau * min(root, 1 / theta)
    return tau, (1 - theta) / sigma
