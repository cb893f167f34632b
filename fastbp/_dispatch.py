"""Which backend takes a call. Under "auto", arrays live on the host, and each call is dispatched.

No card and no Apple core has been timed, so the limits here come from arithmetic alone.
"""

import functools
import platform
from collections.abc import Callable, Sized
from typing import NamedTuple, TypeVar

from fastbp_kernels.aliases import Array
from fastbp_kernels.arrays.blas import is_accelerate
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend, card_of

from ._backends import BackendUnavailableError, Placement, checked, open_backend, open_cupy
from ._ranks import ALONE, Ranks

T = TypeVar("T")

FEWEST_ROWS = 512
"""With fewer, sending the weights to a card takes as long as multiplying by them."""

LEAST_WORK, LEAST_WORK_IN_STEP = 1 << 30, 1 << 20
"""Rows times weights. A CPU has done less before a card has started, on a call or on a step."""

WEIGHTS_FOR_A_COLUMN = 32
"""A CPU multiplies by about so many weights while one number travels to a card or back."""

WIDE = 512
"""Weights for each unit, from which on a network's work is nearly all in large products."""


class CallSize(NamedTuple):
    """About how much one call computes."""

    rows: int
    weights: int = 0
    """Those that multiply a dense row."""
    units: int = 1
    """In all the layers, the input included."""
    columns: int = 0
    """The numbers of a row that would travel to a card and back."""
    batch_size: int | None = None
    """In training."""


NO_ROWS = CallSize(0)


def rows_of(X: object) -> int:
    """Of a dense array as the user gave it. Anything else counts as none, and stays on the CPU."""
    if hasattr(type(X), "tocsr"):
        return 0
    shape = getattr(X, "shape", None)
    return len(X) if shape is None and isinstance(X, Sized) else shape[0] if shape else 0


class Dispatcher:
    def __init__(self, placement: Placement) -> None:
        self.placement = checked(placement)
        self.is_automatic = self.placement.backend == "auto"
        name = "numba" if self.is_automatic else self.placement.backend
        self.default = open_backend(self.placement._replace(backend=name))
        """It holds the parameters, and takes every call that is not sent elsewhere."""
        if self.is_automatic:
            self.default.fetch = functools.partial(_fetched, self.placement)

    def choose(self, X: object, work: CallSize, ranks: Ranks = ALONE) -> tuple[ArrayBackend, str]:
        """The backend, and if there was a choice, why."""
        backend, reason = self._choose(X, work, ranks) if self.is_automatic else (self.default, "")
        if ranks.size > 1 and len(set(ranks.gather(backend.name))) > 1 and self.is_automatic:
            return self.default, "the ranks would choose differently"
        return backend, reason

    def run(
        self,
        X: object,
        work: CallSize,
        call: Callable[[ArrayBackend], T],
        ranks: Ranks = ALONE,
        is_repeatable: Callable[[], bool] = lambda: True,
    ) -> T:
        """`call(backend)`. If a card that was only chosen is full, it is made again on the CPU."""
        backend, _ = self.choose(X, work, ranks)
        try:
            with backend.active():
                return call(backend)
        except MemoryError:
            could_stay = backend.xp is not self.default.xp and card_of(X) is None
            if not (could_stay and ranks.size == 1 and is_repeatable()):
                raise
        return call(self.default)

    def _choose(self, X: object, work: CallSize, ranks: Ranks) -> tuple[ArrayBackend, str]:
        placement, turn = self.placement, ranks.rank_on_host if ranks.size > 1 else None
        if (card := card_of(X)) is not None:
            return open_cupy(_on(placement, card)), "X is on the card"
        if work.rows < FEWEST_ROWS:
            return self.default, "it has too few dense rows to repay a trip to a GPU"
        reason = "its work would not repay a trip to a GPU"
        if _repays_a_card(work):
            try:
                return open_cupy(placement, turn), "its work repays the trip to the card"
            except (BackendUnavailableError, MemoryError) as error:
                reason = str(error)
        is_wide = (
            work.weights >= WIDE * work.units and (work.batch_size or work.rows) >= FEWEST_ROWS
        )
        if is_wide and platform.machine() == "arm64" and is_accelerate():
            return self._numpy, "NumPy's large products run on Apple's matrix unit"
        return self.default, reason

    @functools.cached_property
    def _numpy(self) -> ArrayBackend:
        backend = NumpyBackend()
        backend.fetch = self.default.fetch
        return backend


def _repays_a_card(work: CallSize) -> bool:
    """It does not depend on the epochs, so training in several calls stays on one backend."""
    return (
        work.rows * work.weights >= LEAST_WORK
        and (work.batch_size or work.rows) * work.weights >= LEAST_WORK_IN_STEP
        and work.weights >= WEIGHTS_FOR_A_COLUMN * work.columns
    )


def _on(placement: Placement, card: int) -> Placement:
    return placement._replace(device=card) if placement.device is None else placement


def _fetched(placement: Placement, argument: str, device_array: object) -> Array:
    backend = open_cupy(placement._replace(device=card_of(device_array)))
    with backend.active():
        return backend.to_host(backend.adopt(argument, device_array))
