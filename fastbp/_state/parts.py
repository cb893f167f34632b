"""Networks that come apart: a run of layers, as a network of its own."""

import numbers

import numpy as np

from fastbp_kernels.formulas.rows import OutOfRange

from .._data.columns import Columns
from .progress import Progress
from .snapshots import Snapshot


def bounds(index: object, count: int) -> tuple[int, int]:
    """The start and stop of a slice of `count` layers. Unlike a list's, it must lie within them."""
    if not isinstance(index, slice):
        raise TypeError(f"a network takes a slice of its layers, such as net[:2], got {index!r}")
    if index.step not in (None, 1):
        raise ValueError(f"a slice of a network must have step 1, got {index.step}")
    for end in (end for end in (index.start, index.stop) if end is not None):
        if not isinstance(end, numbers.Integral):
            raise TypeError(f"an index of a network's layers must be an integer, got {end!r}")
        if abs(int(end)) > count:
            raise OutOfRange(f"index {end} is out of range for the {count} layers after the input")
    start, stop, _ = index.indices(count)
    if start >= stop:
        raise OutOfRange(f"a slice of a network must have a layer, got {start}:{stop} of {count}")
    return start, stop


def part(whole: Snapshot, start: int, stop: int) -> Snapshot:
    """It keeps the random stream, column names and frozen layers, but no optimizer's state."""
    architecture, progress = whole.architecture.part(start, stop), whole.progress
    # The input's own block goes with the first layer.
    places = {*range(start + 1 if start else 0, stop + 1)}
    places.add(len(whole.architecture.layers))  # Every slice has the constants, which come last.
    sources = [slot for slot in whole.architecture.plan.slots.values() if slot.layer in places]
    theta = np.empty(architecture.plan.size, architecture.plan.dtype)
    for slot, source in zip(architecture.plan.slots.values(), sources, strict=True):
        slot.view(theta)[...] = source.view(whole.theta)
    is_last = stop == len(whole.architecture.layers) - 1
    columns = Columns(
        None if start else progress.columns.X, progress.columns.y if is_last else None
    )
    if isinstance(frozen := progress.frozen, int):
        frozen = max(0, min(frozen, stop) - start)
    else:
        renamed = zip(architecture.plan.slots, sources, strict=True)
        frozen = tuple(name for name, source in renamed if source.name in frozen) or 0
    fresh = Progress(
        progress.stream, progress.seed, progress.drawn_with, columns=columns, frozen=frozen
    )
    return Snapshot(architecture, theta, fresh)
