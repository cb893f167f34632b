"""The one loop of training: train, validate and score, call back, keep the best, and save.

It drives a network, the members of an ensemble, an estimator or a user's objective.
"""

import threading
import time
from collections.abc import Callable, Sequence

from .callbacks import Callbacks
from .checkpoints import Checkpoint
from .progress_bar import ProgressBar
from .runs import Run

BAR_SECONDS = 0.5
"""About how often the bar moves, if nothing else has to see each epoch."""

NEVER_SET = threading.Event()


def loop(
    runs: Sequence[Run],
    train: Callable[[float], None],
    callbacks: Callbacks | None,
    checkpoint: Checkpoint | None = None,
    progress_bar: bool | None = None,
) -> None:
    """`train(seconds)` advances the runs for about so long, and with 0 by one epoch."""
    bar = ProgressBar(runs, progress_bar)
    try:
        if checkpoint:
            checkpoint.resume()
        for run in runs:
            run.start()
        if checkpoint:
            checkpoint.note_start()
        while running := [(run, len(run.history.loss)) for run in runs if run.is_running]:
            train(0 if callbacks or checkpoint else BAR_SECONDS)
            if trained := [run for run, epochs in running if len(run.history.loss) > epochs]:
                is_stopped = callbacks is not None and callbacks.after_epoch(trained)
                if checkpoint:
                    checkpoint.save(is_stopped)
            bar.show()
        for run in runs:
            run.finish()
    except BaseException:
        for run in runs:
            run.undo_restart()
        raise
    finally:
        bar.close()
        if checkpoint:
            checkpoint.close()


def train_together(group: Sequence[Run], seconds: float, abandoned: threading.Event) -> None:
    """Advance runs that an engine takes in the same calls, for about so long or by one epoch."""
    deadline = time.monotonic() + seconds
    while group and not abandoned.is_set():
        trainers = [run.trainer for run in group]
        most = min(run.assured_epochs for run in group) if seconds else 1
        for run, outcome in zip(group, trainers[0].take(trainers, most, abandoned), strict=True):
            run.record(outcome)
        if not seconds or time.monotonic() >= deadline:
            return
        group = [run for run in group if run.is_running]


def train_alone(run: Run, seconds: float) -> None:
    """Unlike a member of an ensemble, a network that diverges ends the call."""
    train_together([run], seconds, NEVER_SET)
    if run.history.diverged:
        raise FloatingPointError(run.advice)
