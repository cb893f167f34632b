"""The records through which Python hands a program to the driver. Every field is an int64."""

import numpy as np

from ..plan import DType


def _record(fields: str) -> DType:
    return np.dtype([(name, np.int64) for name in fields.split()])


# A size is `fixed + per_row × the tile's rows`. Threads split a step in whole grains.
STEP = _record(
    "kernel operands rows rows_per_row columns columns_per_row depth depth_per_row"
    " row_grain column_grain add split waits_before waits_after"
)
# A region's base moves on by so many bytes with each batch, and each row of three counts: up to
# this tile, up to the thread's next, and up to this one within its batch.
REGION = _record("batch_step row_step next_row_step place_step")
PROGRAM = _record(
    "steps prepare_end tile_end finish_end regions region_count tile_rows threads team"
    " shared_bytes private_bytes flush_subnormals give_way"
)
# The `id` of each NumPy array that the program takes follows.
JOB = _record("program workspace mailboxes rows batch_rows")
# `signal` counts jobs that wait, and is -1 while the worker sleeps on `lock`.
MAILBOX = _record("no_program signal job thread lock give_way acquire release")

ABSOLUTE, SHARED, PRIVATE, FIRST_PRIVATE, FIRST_ARGUMENT = range(5)
"""The regions that every program has. `FIRST_PRIVATE` is thread 0's, as any thread sees it."""

NEVER, ALWAYS, AFTER_FIRST_TILE = range(3)
"""When a product takes its addend."""

HEADER_BYTES = 256
"""The start of the shared region holds the barrier, and that of each private one a `THREAD`."""

# The base address of each region follows.
THREAD = np.dtype([("total", np.float64), ("barriers", np.int64)])
