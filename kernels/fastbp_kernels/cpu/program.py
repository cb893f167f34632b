"""A recorded list of microkernel calls, and how it is run."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..plan import Array
from . import compiler, tables, threads
from .matrix import Matrix, Size, round_up
from .microkernel import Microkernel
from .target import Target, host

PAGE = 4096
ABANDONED = 1 << 62


class Step(NamedTuple):
    kernel: Microkernel
    operands: Sequence[Matrix]
    rows: Size
    columns: Size
    depth: Size
    grains: tuple[int, int]
    add: int
    split: bool
    barrier: bool


class Schedule(NamedTuple):
    """How the rows of a batch are shared out."""

    tile_rows: int
    threads: int
    team: bool
    """Whether the threads share each tile and split its steps, or each take rows of their own."""


class Workspace:
    """Scratch memory. It starts on a page boundary, with the barrier's count of arrivals."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.zeros(size + PAGE, np.uint8)
        self.address = round_up(address_of(self.memory), PAGE)
        self.arrivals = ctypes.c_int64.from_address(self.address)


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


@functools.cache
def driver_function(name: str, first_argument: type = ctypes.c_int64) -> Callable[..., float]:
    """ctypes releases the GIL for the length of each call."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, first_argument, ctypes.c_int64, ctypes.c_int64)
    return prototype(compiler.address(compiler.NumbaFunction(name), host()))


class Program:
    """For each batch: `prepare` once, `tile` for each tile of rows, and `finish` once."""

    def __init__(
        self,
        target: Target,
        schedule: Schedule,
        phases: Sequence[Sequence[Step]],
        regions: Sequence[tuple[int, int]],
        scratch_bytes: tuple[int, int],
        constants: Sequence[Array],
        flush_subnormals: bool,
    ) -> None:
        steps = [step for phase in phases for step in phase]
        operands = [np.array([m[:4] for m in step.operands], np.int64) for step in steps]
        rows = [
            (
                compiler.address(step.kernel, target),
                address_of(table),
                *step.rows,
                *step.columns,
                *step.depth,
                *step.grains,
                step.add,
                step.split,
                step.barrier,
            )
            for step, table in zip(steps, operands, strict=True)
        ]
        step_table, region_table = np.array(rows, tables.STEP), np.array(regions, tables.REGION)
        fields = (
            address_of(step_table),
            *np.cumsum([len(phase) for phase in phases]),
            address_of(region_table),
            len(regions),
            *schedule,
            *scratch_bytes,
            flush_subnormals,
            threads.yield_function(),
        )
        header = np.array(fields, tables.PROGRAM)
        self._memory = header, step_table, region_table, operands, constants
        self._address = address_of(header)
        self._job = struct.Struct(f"{tables.JOB.itemsize // 8 + len(regions)}q")
        self._run = driver_function("run", ctypes.c_char_p)
        self._helpers = schedule.threads - 1
        self._workspace_bytes = scratch_bytes[0] + schedule.threads * scratch_bytes[1]

    def run(self, spares: list[Workspace], rows: int, batch_rows: int, *arguments: Array) -> float:
        """Run on the arrays that the recording declared, and return the sum of the totals.

        A workspace is borrowed from `spares`, so that repeated calls touch no new pages.
        """
        try:
            workspace = spares.pop()
        except IndexError:
            workspace = Workspace(self._workspace_bytes)
        if workspace.size < self._workspace_bytes:
            workspace = Workspace(self._workspace_bytes)
        workspace.arrivals.value = 0
        addresses = map(address_of, arguments)
        job = self._job.pack(self._address, workspace.address, rows, batch_rows, *addresses)
        total: float = (
            self._run_together(job, workspace, arguments) if self._helpers else self._run(job, 0, 0)
        )
        spares.append(workspace)
        return total

    def _run_together(self, job: bytes, workspace: Workspace, arguments: Sequence[Array]) -> float:
        def take_part(thread: int, _kept_alive: object = (workspace, arguments)) -> float:
            return float(self._run(job, thread, 0))

        workers = [threads.hire() for _ in range(self._helpers)]
        try:
            for thread, inbox in enumerate(workers, 1):
                inbox.put(functools.partial(take_part, thread))
            return take_part(0)
        except BaseException:
            # Ctrl-C can come before every thread has started: let those that have run out.
            workspace.arrivals.value = ABANDONED
            threads.wait_for(workers)
            raise
        finally:
            threads.release(workers)
