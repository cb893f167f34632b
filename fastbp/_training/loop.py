"""The one loop of training: resume, train, validate, call back, save, and say why it ended.

It drives a network, the members of an ensemble, an estimator or a user's objective.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fastbp_kernels.engine import spans

from .._ranks import ALONE, Ranks
from .checkpoints import Checkpoint
from .progress_bar import ProgressBar
from .runs import Run
from .threads import for_each

TURN_SECONDS = 0.5
"""About how often the bar moves, if nothing else has to see each epoch."""


@dataclass
class Loop:
    runs: Sequence[Run]
    callback: Callable[[], object] | None = None
    checkpoint: Checkpoint | None = None
    """Only the first rank has it."""
    progress_bar: bool | None = None
    ranks: Ranks = ALONE
    is_ensemble: bool = False
    """If so, ranks share out the runs instead of the rows, and a run may diverge by itself."""
    threads: int = 1
    """How many runs may train at the same time."""

    def run(self) -> None:
        runs, ranks = self.runs, self.ranks
        # Ranks that share a network's rows must take the same epochs between their exchanges.
        shares_rows = ranks.size > 1 and not self.is_ensemble
        is_watched = any(ranks.gather(bool(self.callback or self.checkpoint))) or shares_rows
        self._resume()
        with contextlib.ExitStack() as stack:
            bar = ProgressBar(runs, self.progress_bar if ranks.rank == 0 else False)
            stack.callback(bar.close)
            if self.checkpoint:
                stack.callback(self.checkpoint.close)
            for run in runs:
                stack.enter_context(run.started())
            while any(run.is_running for run in runs):
                lengths = [len(run.history.loss) for run in runs]
                self._train(lengths, one_epoch=is_watched)
                if runs[0].history.diverged and not self.is_ensemble:
                    raise FloatingPointError(runs[0].advice)
                bar.show()
                if is_watched and any(
                    len(r.history.loss) > n for r, n in zip(runs, lengths, strict=True)
                ):
                    self._after_epoch()
            for run in runs:
                run.finish()

    def _resume(self) -> None:
        """From the checkpoint if there is one, and on every rank from the first rank's networks."""
        runs, ranks = self.runs, self.ranks
        stored = self.checkpoint.read() if self.checkpoint else None
        if stored is None and ranks.size > 1 and ranks.rank == 0:
            stored = [run.standing() for run in runs], False
        if (stored := ranks.share(stored)) is None:
            return
        standings, was_stopped_by_callback = stored
        for run, standing in zip(runs, standings, strict=True):
            run.adopt(standing)
        if was_stopped_by_callback and any(run.is_running for run in runs):
            # Only the callback knows whether it ended the run for good, or for want of time.
            self._stop_if(self._asks_to_stop())
            for run, standing in zip(runs, standings, strict=True):
                run.model.restore(standing.snapshot)  # Its edits were in the checkpoint already.

    def _train(self, lengths: list[int], one_epoch: bool) -> None:
        """Give each run a turn. `lengths` are the numbers of epochs that they have had."""
        runs, ranks = self.runs, self.ranks if self.is_ensemble else ALONE
        own = [i for i in range(ranks.rank, len(runs), ranks.size) if runs[i].is_running]
        groups = _groups([runs[i] for i in own])
        threads = min(self.threads, len(groups))
        seconds = 0 if one_epoch else TURN_SECONDS * threads / max(1, len(groups))

        def take_turn(group: list[Run], abandoned: threading.Event) -> None:
            deadline = time.monotonic() + seconds
            while True:
                trainers = [run.trainer for run in group]
                most = 1 if one_epoch else min(run.assured_epochs for run in group)
                for run, outcome in zip(
                    group, trainers[0].take(trainers, most, abandoned), strict=True
                ):
                    run.record(outcome)
                group = [run for run in group if run.is_running]
                if not group or abandoned.is_set() or time.monotonic() >= deadline:
                    return

        for_each(take_turn, groups, threads)
        if ranks.size > 1:
            news = ranks.gather({i: runs[i].standing(since=lengths[i]) for i in own})
            for standings in news[: ranks.rank] + news[ranks.rank + 1 :]:
                for i, standing in standings.items():
                    runs[i].adopt(standing)

    def _after_epoch(self) -> None:
        checkpoint = self.checkpoint
        with checkpoint.saving() if checkpoint else contextlib.nullcontext():
            asked = self._asks_to_stop()
        if self._stop_if(asked) and checkpoint:
            checkpoint.save(stopped_by_callback=True)

    def _asks_to_stop(self) -> bool:
        """Only True does, of any library. A count that `file.write` returns, say, does not."""
        if self.callback is None:
            return False
        answer = self.callback()
        for run in self.runs:
            run.trainer.after_callback()
        return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))

    def _stop_if(self, asked: bool) -> bool:
        """Stop every run if any rank has asked for it. Returns whether one has."""
        if stops := any(self.ranks.gather(asked)):
            for run in self.runs:
                run.stop()
        return stops


def _groups(runs: list[Run]) -> list[list[Run]]:
    """Of runs that an engine trains in the same calls."""
    if len(runs) == 1:
        return [runs]
    alike: dict[tuple[Hashable, int], list[Run]] = {}
    for run in runs:
        alike.setdefault(run.trainer.grouping(), []).append(run)
    return [group[span] for (_, most), group in alike.items() for span in spans(len(group), most)]
