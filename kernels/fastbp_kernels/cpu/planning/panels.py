"""Copies of a product's factors, in the forms that it reads quickest: panels, and bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..runtime.matrix import Matrix, round_up
from .layouts import Layouts
from .recorder import Recorder

BFLOAT16_BYTES = 2


def panel_elements(recorder: Recorder, like: Matrix, paired: bool) -> int:
    """How much memory `in_panels` takes, in elements of the network's dtype."""
    lines = -(-recorder.memory.most(like.rows) // (1 + paired))
    return lines * round_up(like.columns.fixed, recorder.panel)


def in_panels(recorder: Recorder, memory: Matrix, like: Matrix, paired: bool) -> Matrix:
    """View `memory` as a matrix shaped as `like` is, in panels that a product streams through."""
    itemsize = BFLOAT16_BYTES if paired else recorder.itemsize
    return memory._replace(
        row_stride=recorder.panel * itemsize,
        column_stride=round_up(recorder.memory.most(like.rows), 1 + paired) * itemsize,
        rows=like.rows,
        columns=like.columns,
        paired=paired,
    )


def pack(recorder: Recorder, to: Matrix, source: Matrix) -> Matrix:
    sharing = recorder.sharing
    # Where threads split each product, each packs the panels that it goes on to read.
    is_one_group = sharing.splits_steps and sharing.groups == 1
    in_columns = is_one_group and source.columns.fixed >= sharing.threads * recorder.panel
    recorder.copy(to, source, in_columns)
    return to


@contextmanager
def packed_for_sum(layouts: Layouts, A: Matrix, B: Matrix) -> Iterator[tuple[Matrix, Matrix]]:
    """The factors of a product whose depth is the tile's rows, each copied if that pays."""
    recorder, height, width = layouts.recorder, A.rows.fixed, B.columns.fixed
    target, may_copy = recorder.target, recorder.sharing.packs and not A.sparse
    if may_copy and target.copies_factor(recorder.dtype, height, width):
        A = layouts.assign(layouts.column_major(height), A.T).T
    if may_copy and target.copies_factor(recorder.dtype, width, height):
        memory = layouts.new(round_up(width, recorder.panel))
        yield A, pack(recorder, in_panels(recorder, memory, B, paired=False), B)
        layouts.release(memory)
    else:
        yield A, B


@contextmanager
def rounded_left(layouts: Layouts, A: Matrix) -> Iterator[Matrix]:
    """A tile's value in bfloat16, as the A of a product with weights."""
    recorder = layouts.recorder
    with _half_tile(layouts, A) as memory:
        to = memory._replace(column_stride=BFLOAT16_BYTES, columns=A.columns, paired=True)
        if recorder.is_row_major(A):
            recorder.round(to, A)
        else:
            transposed = layouts.assign(layouts.new(A.columns.fixed), A)
            recorder.round(to, transposed)
            layouts.release(transposed)
        yield to


@contextmanager
def rounded_for_sum(layouts: Layouts, A: Matrix, B: Matrix) -> Iterator[tuple[Matrix, Matrix]]:
    """In bfloat16, the factors of a product whose depth is the tile's rows."""
    recorder = layouts.recorder
    with _half_tile(layouts, A.T) as left, _half_tile(layouts, B) as right:
        # Two rows of bfloat16 are interleaved in the memory of two half-length rows.
        left = left._replace(columns=A.rows, paired=True)
        recorder.copy(left, A.T)
        yield left.T, pack(recorder, in_panels(recorder, right, B, paired=True), B)


@contextmanager
def _half_tile(layouts: Layouts, like: Matrix) -> Iterator[Matrix]:
    """Borrow memory for a value in bfloat16. A spare vector in each row avoids cache conflicts."""
    recorder = layouts.recorder
    memory = layouts.new(round_up(like.columns.fixed, recorder.panel) // 2 + recorder.lanes)
    yield memory
    layouts.release(memory)
