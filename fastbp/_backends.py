"""Finding a backend that works here, and opening it."""

import functools
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import fastbp_kernels.cpu.threads  # noqa: F401  Shows the pool to threadpoolctl from the start.
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.forks import uninterrupted

from . import _arguments


class HasBackend(Protocol):
    @property
    def _backend(self) -> ArrayBackend: ...


S = TypeVar("S", bound=HasBackend)
R = TypeVar("R")
P = ParamSpec("P")


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here.

    Examples
    --------
    >>> try:
    ...     net = fastbp.Network([3, 1], backend="cupy")
    ... except fastbp.BackendUnavailableError:
    ...     net = fastbp.Network([3, 1], backend="numba")
    """


@dataclass(frozen=True)
class BackendInfo:
    """What `backends` found out about one backend.

    Attributes
    ----------
    name : str
    usable : bool
    reason : str or None
        Why it is not usable.
    device : str or None
        The processor or the card that it computes on.
    simd_bits : int or None
        For numba, the width of the CPU's vectors.
    threads : int or None
        For numba, the most that it uses by default.

    Examples
    --------
    >>> info = fastbp.backends()["numpy"]
    >>> info.usable, info.reason
    (True, None)
    """

    name: str
    usable: bool
    reason: str | None = None
    device: str | None = None
    simd_bits: int | None = None
    threads: int | None = None


class Placement(NamedTuple):
    """Where and how a network computes. A backend ignores what does not apply to it."""

    backend: str = "auto"
    threads: int | None = None
    device: int | None = None
    precision: str = "full"


def card_count() -> int:
    """It raises unless CuPy finds a card. It starts none."""
    if importlib.util.find_spec("cupy") is None:
        raise BackendUnavailableError(
            "the cupy backend needs CuPy, which is not installed: install fastbp with the extra "
            'for your driver, as in pip install ".[cuda12]" or ".[cuda13]"'
        )
    try:
        with uninterrupted():
            from fastbp_kernels.cuda import backend, card  # noqa: F401

        return card.card_count()
    except Exception as error:  # A broken CUDA installation fails in many ways.
        raise _no_card(error) from error


def open_cupy(placement: Placement, local_rank: int | None = None) -> ArrayBackend:
    """With a `local_rank` and no device, processes take the cards in turn."""
    count, device = card_count(), placement.device
    from fastbp_kernels.cuda.backend import shared_backend
    from fastbp_kernels.cuda.card import open_card

    if device is None and local_rank is not None:
        device = local_rank % count
    try:
        return shared_backend(open_card(device), placement.precision)
    except (ValueError, MemoryError):
        raise
    except Exception as error:
        raise _no_card(error) from error


def _no_card(error: Exception) -> BackendUnavailableError:
    return BackendUnavailableError(
        "the cupy backend needs an NVIDIA GPU, its driver, and the matching extra, cuda12 or "
        f"cuda13. CuPy says: {error}"
    )


def _open_numba(placement: Placement) -> ArrayBackend:
    try:
        with uninterrupted():
            from fastbp_kernels.cpu.backend import CpuBackend
    except ImportError as error:  # It names the versions that would work.
        raise BackendUnavailableError(str(error)) from error
    return CpuBackend(placement.threads, precision=placement.precision)


_OPENERS: dict[str, Callable[[Placement], ArrayBackend]] = {
    "cupy": open_cupy,
    "numba": _open_numba,
    "numpy": lambda placement: NumpyBackend(),
}


def checked(placement: Placement) -> Placement:
    """With what `FASTBP_BACKEND` says in place of "auto"."""
    argument, (name, threads, device, precision) = "backend", placement
    if name == "auto":
        argument, name = "FASTBP_BACKEND", os.environ.get("FASTBP_BACKEND") or name
    return Placement(
        _arguments.one_of(argument, name, ["auto", *_OPENERS]),
        None if threads is None else _arguments.whole("threads", threads, least=1),
        None if device is None else _arguments.whole("device", device, least=0),
        _arguments.one_of("precision", precision, ("full", "tf32", "bf16")),
    )


def open_backend(placement: Placement) -> ArrayBackend:
    """The one that is named, which must not be "auto"."""
    return _OPENERS[placement.backend](placement)


def on_backend(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Run a method with its object's card current."""

    @functools.wraps(method)
    def wrapped(self: S, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        with self._backend.active():
            return method(self, *arguments, **keywords)

    return wrapped


def backends() -> dict[str, BackendInfo]:
    """Every backend by name, and whether it works here.

    Returns
    -------
    dict of str to BackendInfo

    Examples
    --------
    >>> sorted(fastbp.backends())
    ['cupy', 'numba', 'numpy']
    """
    found = {}
    for name, opener in _OPENERS.items():
        try:
            backend = opener(Placement())
        except BackendUnavailableError as error:
            found[name] = BackendInfo(name, usable=False, reason=str(error))
        else:
            details = backend.device, backend.simd_bits, backend.threads
            found[name] = BackendInfo(name, True, None, *details)
    return found
