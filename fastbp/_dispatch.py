"""Which backend takes a call. Under "auto", arrays live on the host, and each call is dispatched.

No card and no Apple core has been timed, so the figures here come from arithmetic alone.
"""

import functools
import math
import platform
import traceback
import warnings
from collections.abc import Callable, Sized
from typing import NamedTuple, TypeVar

from numpy.lib import NumpyVersion

from fastbp_kernels.aliases import AnyArray
from fastbp_kernels.arrays.blas import is_accelerate
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend, card_of
from fastbp_kernels.forks import cached_property
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.plan import Plan

from ._backends import (
    BackendUnavailableError,
    Placement,
    card_count,
    checked,
    open_backend,
    open_cupy,
)
from ._ranks import ALONE, Ranks

T = TypeVar("T")

LEAST_SECONDS = {"predict": 2.0, "gradients": 2.0, "fit": 0.1}
"""What a pass or an epoch must take the CPU, since a card needs seconds to start. The number of
epochs plays no part, so that training in several calls stays on one backend."""

LEAST_SPEED_UP = 2

SMALL_CALL = 1 << 24
"""Rows times parameters. A smaller call is too quick for a card, so nothing is estimated."""

MULTIPLY_ADDS = {"float32": 4e12, "float64": 4e12 / 64}
MEMORY_BYTES, COPIED_BYTES, LAUNCHES = 250e9, 5e9, 2e5
"""What a modest consumer card does in a second. The copies are between it and the host."""

OLDEST_CUPY = "14.3.0"
"""The oldest that the tests run on."""

WIDE, LARGE_BATCH = 512, 512
"""From so many weights for each unit, and so many rows, nearly all work is in large products."""

NOT_THE_CARDS_FAULT = ValueError, TypeError, FloatingPointError, Warning
"""Bad input, divergence, and a warning that the user has turned into an error."""

card_failure = ""
"""Once a card that was only chosen has failed, why. The process then chooses none again."""


class CallSize(NamedTuple):
    """What the choice of a backend depends on, besides where X lives."""

    plan: Plan
    task: str
    """One of "predict", "gradients" and "fit"."""
    rows: int
    batch_size: int | None = None
    """In training by steps."""
    networks: int = 1

    @property
    def batch_rows(self) -> int:
        return min(self.batch_size or self.rows, self.rows)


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

    def choose(
        self, X: object, size: CallSize | None = None, ranks: Ranks = ALONE
    ) -> tuple[ArrayBackend, str]:
        """The backend, and if there was a choice, why. With no `size`, the call is small."""
        backend, reason = self._choose(X, size, ranks) if self.is_automatic else (self.default, "")
        if ranks.size > 1 and len(set(ranks.gather(backend.name))) > 1 and self.is_automatic:
            return self.default, "the ranks would choose differently"
        return backend, reason

    def is_chosen_card(self, backend: ArrayBackend, X: object) -> bool:
        """Whether it is a card that the user has asked for neither by name nor by X."""
        return backend.xp is not self.default.xp and card_of(X) is None

    def run_on_chosen_card(
        self,
        card: ArrayBackend,
        call: Callable[[ArrayBackend], T],
        is_repeatable: Callable[[], bool],
    ) -> T:
        """`call(card)`, or if that fails while it can be repeated, the same call on the CPU."""
        try:
            with card.active():
                return call(card)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Their variables hold the card's memory.
            if not isinstance(error, Exception) or isinstance(error, NOT_THE_CARDS_FAULT):
                raise
            if not is_repeatable():
                if card.is_card_error(error):
                    _give_up_cards(repr(error))
                raise
            failure = repr(error)
        finally:
            card.free_cached_memory()
        # The user's own code may raise anything, so the card is blamed only if the CPU succeeds.
        result = call(self.default)
        _give_up_cards(failure)
        return result

    def _choose(self, X: object, size: CallSize | None, ranks: Ranks) -> tuple[ArrayBackend, str]:
        if (card := card_of(X)) is not None:
            return open_cupy(_on(self.placement, card)), "X is on the card"
        if size is None or size.rows * size.plan.size * size.networks < SMALL_CALL:
            return self.default, "it has too few dense rows to repay a trip to a GPU"
        repays, reason = _repays_a_card(size, self.default.threads)
        if repays:
            if not (obstacle := card_failure or _missing_card()):
                try:
                    local_rank = ranks.rank_on_host if ranks.size > 1 else None
                    return open_cupy(self.placement, local_rank), reason
                except (BackendUnavailableError, MemoryError) as error:
                    _give_up_cards(repr(error))
            reason = f"{obstacle or card_failure} ({reason})"
        if platform.machine() == "arm64" and _has_large_products(size) and is_accelerate():
            return self._numpy, "NumPy's large products run on Apple's matrix unit"
        return self.default, reason

    @cached_property
    def _numpy(self) -> ArrayBackend:
        backend = NumpyBackend()
        backend.fetch = self.default.fetch
        return backend


def estimates(size: CallSize, threads: int) -> tuple[float, float]:
    """The seconds of a pass or an epoch: by the CPU's planner, and at worst on a card."""
    from fastbp_kernels.cpu.planning import scheduling  # It imports Numba, which is slow.

    plan, batch, graph = size.plan, size.batch_rows, tasks.prediction(size.plan)
    # A gradient is taken to be three passes, since the call may bring a loss of its own.
    demand = scheduling.demand(plan, graph)
    if size.task != "predict":
        demand = demand._replace(passes=3, summed=plan.size - demand.tabled)
    batches, item = size.rows / batch, plan.dtype.itemsize
    steps = math.ceil(batches) if size.batch_size else 0
    side_by_side = min(size.networks, threads)
    cpu = scheduling.seconds(demand, batch, threads // side_by_side, steps)

    # Layer by layer, each value is written and read twice. Adam moves each parameter eight times.
    values = demand.units + scheduling.LOOKUP_COST * demand.looked_up
    moved = item * (4 * demand.passes * batch * values + 8 * plan.size)
    products = demand.passes * batch * demand.weights / MULTIPLY_ADDS[plan.dtype.name]
    card = products + moved / MEMORY_BYTES + demand.passes * len(graph.nodes) / LAUNCHES
    # Each epoch may have to copy the rows again, and brings back the parameters and Adam's state.
    copied = item * (size.rows * (plan.n_in + plan.n_out) + 4 * size.networks * plan.size)
    return (
        cpu * batches * math.ceil(size.networks / side_by_side),
        card * batches * size.networks + copied / COPIED_BYTES,
    )


@functools.lru_cache(maxsize=256)
def _repays_a_card(size: CallSize, threads: int) -> tuple[bool, str]:
    cpu, card = estimates(size, threads)
    what = "an epoch" if size.task == "fit" else "a pass"
    reason = f"{what} should take the CPU {cpu:.3g} s, and a modest GPU {card:.3g} s once started"
    return cpu >= max(LEAST_SECONDS[size.task], LEAST_SPEED_UP * card), reason


def _missing_card() -> str:
    """Why there is no card to choose, if there is none."""
    try:
        card_count()
    except BackendUnavailableError as error:
        return str(error)
    from fastbp_kernels.cuda.card import cupy_version

    if NumpyVersion(found := cupy_version()) < OLDEST_CUPY:
        return f"CuPy {found} is older than {OLDEST_CUPY}, the oldest that fastbp is tested with"
    return ""


def _give_up_cards(failure: str) -> None:
    global card_failure
    if not card_failure:
        card_failure = f"the GPU failed with {failure}"
        message = f'{card_failure}, so "auto" keeps host arrays on the CPU in this process'
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _has_large_products(size: CallSize) -> bool:
    weights = sum(W.size for W in size.plan.matrices)
    units = size.plan.n_in + sum(W.shape[0] for W in size.plan.matrices)
    return weights >= WIDE * units and size.batch_rows >= LARGE_BATCH


def _on(placement: Placement, card: int) -> Placement:
    return placement._replace(device=card) if placement.device is None else placement


def _fetched(placement: Placement, argument: str, device_array: object) -> AnyArray:
    backend = open_cupy(placement._replace(device=card_of(device_array)))
    with backend.active():
        return backend.to_host(backend.adopt(argument, device_array))
