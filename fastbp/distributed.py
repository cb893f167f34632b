"""Training across processes and machines, over an mpi4py communicator. Pass it as `comm=`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from mpi4py import MPI

from fastbp_kernels.aliases import Array
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import FIRST, Engine, EpochResults, Rows, Training

from ._backends import Placement
from ._ranks import Ranks

__all__: list[str] = []

T = TypeVar("T")
CardSum: TypeAlias = Callable[[Array], None]

_RANKS = MPI.Comm.Create_keyval()


_KNOWN_TO_ALL = "fastbp_known_to_all_ranks"
"""An error with this attribute has been sent or received, so no rank waits to hear of it."""


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str

    def as_error(self, rank: int) -> Exception:
        error = self.kind(f"on rank {rank}: {self.message}")
        setattr(error, _KNOWN_TO_ALL, True)
        return error


class MpiRanks(Ranks):
    """Cards add up through NCCL if each rank has its own, and otherwise through MPI on the host."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        cores = getattr(os, "sched_getaffinity", lambda process: {0})(0)
        self.rank_on_host = host.rank
        self._sharing_cores = sum(bool(cores & theirs) for theirs in host.allgather(cores))
        self._host = host.bcast(self.rank)  # A host is known by the first rank on it.
        host.Free()
        self._backend: ArrayBackend = NumpyBackend()
        self._nccl_sum: CardSum | None = None
        self._nccl_sums: dict[tuple[Any, ...], CardSum | None] = {}

    @classmethod
    def of(cls, comm: Any) -> Self:
        if not isinstance(comm, MPI.Intracomm):
            raise TypeError(f"comm must be an mpi4py communicator, got {comm!r}")
        if comm.Get_attr(_RANKS) is None:
            comm.Set_attr(_RANKS, cls(comm))
        ranks: Any = comm.Get_attr(_RANKS)
        return ranks  # type: ignore[no-any-return]

    def share_of_host(self, placement: Placement, backend: ArrayBackend) -> Placement:
        """A part of the cores, and the next card in turn, unless the user has chosen."""
        if backend.name == "numba" and placement.threads is None:
            from fastbp_kernels.cpu.threads import default_count

            return placement._replace(threads=default_count(self._sharing_cores))
        if backend.name == "cupy" and placement.device is None:
            from fastbp_kernels.cuda.card import card_count

            return placement._replace(device=self.rank_on_host % card_count())
        return placement

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all.

        Every exchange begins with a gather. A rank that fails sends its error in place of its next
        value, and so the others hear of it wherever they have come to.
        """
        try:
            yield
        except BaseException as error:
            if not hasattr(error, _KNOWN_TO_ALL):
                kinds = (k for k in (TypeError, ValueError, OSError) if isinstance(error, k))
                self.comm.allgather(_Failure(next(kinds, RuntimeError), str(error) or repr(error)))
                setattr(error, _KNOWN_TO_ALL, True)
            raise
        self.wait()

    def gather(self, value: T) -> list[T]:
        values: list[T] = self.comm.allgather(value)
        for rank, each in enumerate(values):
            if isinstance(each, _Failure):
                raise each.as_error(rank)
        return values

    def copy_first(self, backend: ArrayBackend, array: Array) -> None:
        on_host = backend.to_host(array)
        self.wait()
        self.comm.Bcast(on_host)
        array[...] = backend.asarray(on_host, array.dtype)

    def add_up(self, backend: ArrayBackend, gradient: Array, cost: float) -> tuple[Array, float]:
        self._connect(backend)
        self._all_reduce(gradient)
        return gradient, sum(self.gather(cost))

    def train(
        self, engine: Engine, trainings: Sequence[Training], rows: Rows, sizes: Array
    ) -> list[EpochResults]:
        if sizes is None:  # A communicator of one rank.
            return engine.train(trainings, rows)
        (training,) = trainings
        # The first rank's rates count, since a user's schedule may give each rank its own.
        vectors, (table,) = training.in_place().working, self.share(training.table)
        table[:, FIRST] = sizes[:, : self.rank].sum(axis=1)
        edges = pairwise([0, *np.cumsum(sizes[:, self.rank]).tolist()])
        table, spare = engine.xp.asarray(table), engine.xp.zeros_like(vectors.theta)
        own_cost, penalty, owed = 0.0, 0.0, len(table)
        self._connect(engine.backend)
        try:
            for (start, stop), coefficients in zip(edges, table, strict=True):
                batch = rows.select(slice(start, stop))
                gradient, cost = engine.sums(vectors.theta, batch, coefficients)
                self._all_reduce(gradient)
                owed, own_cost = owed - 1, own_cost + cost
                penalty += engine.update(training.stages, gradient, vectors, vectors, coefficients)
        finally:
            # For speed, steps gather nothing. So a rank that fails still takes part in every sum.
            for _ in range(owed):
                self._all_reduce(spare)
        # Different processors may round an update differently.
        for array in vectors:
            self.copy_first(engine.backend, array)
        total = sum(self.gather(float(own_cost + (penalty if self.rank == 0 else 0))))
        return [EpochResults([total], [], [])]

    def _connect(self, backend: ArrayBackend) -> None:
        """Get ready to add up this backend's arrays."""
        card = getattr(backend, "card", None)
        self.insist_on("kind of device", "a GPU" if card else "a CPU")
        if card:
            # A card's index counts among those that the launcher lets this rank see.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            cards = tuple(self.gather((self._host, visible, card.index)))
            if cards not in self._nccl_sums:
                self._nccl_sums[cards] = self._open_nccl() if len(set(cards)) == self.size else None
            self._nccl_sum, self._backend = self._nccl_sums[cards], backend

    def _all_reduce(self, array: Array) -> None:
        if isinstance(array, np.ndarray):
            self.comm.Allreduce(MPI.IN_PLACE, array)
        elif self._nccl_sum:
            self._nccl_sum(array)
        else:
            on_host = self._backend.to_host(array)
            self.comm.Allreduce(MPI.IN_PLACE, on_host)
            array[...] = self._backend.asarray(on_host, array.dtype)

    def _open_nccl(self) -> CardSum | None:
        """NCCL's sum, unless some rank lacks the library or NCCL refuses these cards."""
        from fastbp_kernels.cuda import card

        identity = nccl_sum = None
        with suppress(ImportError, AttributeError, RuntimeError):
            identity = card.nccl_identity()
        if any(self.gather(identity is None)):
            return None
        identity = self.share(identity)
        with suppress(RuntimeError):
            nccl_sum = card.nccl_sum(self.size, identity, self.rank)
        return None if any(self.gather(nccl_sum is None)) else nccl_sum
