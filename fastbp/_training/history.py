"""The record of one run of training."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """The record of one call of `fit` or `minimize`.

    Attributes
    ----------
    loss : list of float
        For each epoch, the mean of J over its batches, each taken before its step. With `LBFGS`
        or `BFGS`, J after each iteration.
    validation_loss : list of float
        After each epoch, the mean loss on the validation rows, with no L2 and no dropout.
    best_epoch : int or None
        With `patience`, the index of the epoch whose weights are kept.
    stopped_early : bool
        Whether `patience` or the callback ended the run.
    diverged : bool
        Whether a member of an `Ensemble` stopped because its next epoch was not finite.
    reason : str or None
        Why the run ended: "epochs", "patience" or "callback"; with `LBFGS` or `BFGS` also
        "converged", "no descent" or "evaluations"; and for a member of an `Ensemble` "diverged".
    metric : list of float
        After each epoch, `fit`'s `metric` on the validation rows, or else on the training rows.

    Examples
    --------
    >>> history = fastbp.Network([3, 1]).fit(np.eye(3), [1, 2, 3], epochs=5)
    >>> len(history.loss), history.reason
    (5, 'epochs')
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    diverged: bool = False
    reason: str | None = None
    metric: list[float] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update(vars(History()) | state)

    def plot(self, axes: Any = None) -> Any:
        """Draw the losses with Matplotlib.

        Parameters
        ----------
        axes : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from matplotlib import pyplot

        axes = axes or pyplot.subplots()[1]
        for label, losses in (("training", self.loss), ("validation", self.validation_loss)):
            if losses:
                axes.plot(range(1, len(losses) + 1), losses, label=label)
        if self.best_epoch is not None:
            axes.axvline(self.best_epoch + 1, color="grey", linestyle=":", label="kept")
        axes.set(xlabel="epoch", ylabel="loss")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
        return axes

    def _curves(self) -> dict[str, list[float]]:
        """All that has a number for each epoch, by the field's name."""
        return {"loss": self.loss, "validation_loss": self.validation_loss, "metric": self.metric}

    def _judge(self, epoch: int, patience: int) -> None:
        """Apply `patience` to the next epoch."""
        losses, best = self.validation_loss or self.loss, self.best_epoch

        def rank(i: int) -> tuple[float, float]:
            """Lower is better. The loss decides between epochs with the same metric."""
            score = self.metric[i] if self.metric else 0
            return (math.inf if math.isnan(score) else -score), losses[i]

        if best is None or rank(epoch) < rank(best) or math.isnan(losses[best]):
            self.best_epoch = best = epoch
        if epoch - best >= patience:
            self.stopped_early, self.reason = True, "patience"
