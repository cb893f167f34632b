"""Native calls that are recorded once and replayed many times, with no Python between them."""

from collections.abc import Mapping

import numpy as np

from ...aliases import AnyArray, Array
from ..codegen import compiler
from ..codegen.target import host
from . import native, workers
from .native import NumbaFunction, address_of
from .program import Program, Workspace
from .tables import SERIES_COUNT_AT


class Series:
    """Each method records a call, and `run` replays them `times` times. Arrays are contiguous."""

    def __init__(self, times: int) -> None:
        self.times = times
        self._calls: list[int] = []
        self._kept: list[object] = []
        self._helpers = 0
        self._borrowed: list[tuple[list[Workspace], Workspace]] = []

    def copy(self, to: Array, source: Array) -> None:
        """Copy an array. One of the two has an extra first axis, which the repetition indexes."""
        size = min(to.nbytes, source.nbytes)
        steps = [size * (array.nbytes > size) for array in (to, source)]
        first = address_of(to), address_of(source), size
        self._record(native.COPY, first + np.arange(self.times)[:, None] * (*steps, 0), to, source)

    def program(
        self,
        program: Program,
        spares: list[Workspace],
        rows: int,
        batch_rows: int,
        arrays: Mapping[str, AnyArray],
    ) -> float:
        """Record a `Program.run`. This returns 0, and the real totals come from `run`."""
        workspace, job = program.job(spares, rows, batch_rows, arrays)
        self._borrowed.append((spares, workspace))
        self._helpers = max(self._helpers, program.sharing.threads - 1)
        self._record(native.DRIVER, np.frombuffer(job, np.int64)[None], program, arrays)
        return 0.0

    def run(self) -> Array:
        """Make the calls. Returns a row for each repetition, with the total of each program."""
        functions = self._calls[::3]
        results = np.empty((self.times, len(functions)))
        has_helpers = self._helpers > 0 and workers.pool.alert(self._helpers) > 0
        series_count = workers.pool.address + SERIES_COUNT_AT
        header = [self.times, len(functions), address_of(results), series_count, has_helpers]
        native.loaded(native.REPEAT)(np.array(header + self._calls, np.int64).tobytes())
        for spares, workspace in self._borrowed:
            spares.append(workspace)
        return results[:, np.equal(functions, compiler.address(native.DRIVER, host()))]

    def _record(self, function: NumbaFunction, arguments: Array, *used: object) -> None:
        """`arguments` has a row for each repetition, or one for all. `used` is kept alive."""
        step = arguments.strides[0] if len(arguments) > 1 else 0
        self._calls += compiler.address(function, host()), address_of(arguments), step
        self._kept.append((arguments, used))
