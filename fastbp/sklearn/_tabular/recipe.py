"""The networks for one table: a search among a few styles of regularisation, and then a bag.

The search trains each style on the same folds, and finds the blend with the least validation loss.
The bag has the styles in that proportion, on other folds. All of them make the prediction.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array

from ... import AdamW, Ensemble, Loss, Network, Scaled
from ...schedules import Cosine, WarmUp
from .features import encode
from .training_rows import TrainingRows

HIDDEN, ACTIVATION, RATE = (128, 128, 128), "silu", 6e-3

USUAL_ROWS = 3000
"""`STYLES` suit tables of up to so many rows. A larger table is regularised less."""

ROWS_SEEN, FEWEST_EPOCHS, MOST_EPOCHS = 640_000, 8, 60
"""A member trains until it has seen so many rows, within these bounds on the epochs."""

AVERAGED_SHARE = 1 / 30
"""A member's weights are a moving average over about this share of its steps."""

BLEND_VOTES = 16

NOISE_MEMBERS = 4

SUMMARY_COLUMNS = 8
"""The features see at most so many mixtures of the classes or the targets."""


class Style(NamedTuple):
    """How a member is kept from overfitting. Tables differ widely in which suits them."""

    dropout: float
    weight_decay: float
    prior: float
    """λ of the L2 penalty, times the number of rows."""
    focus: float
    """Each column of X is multiplied by its importance to this power. A network, unlike a tree, is
    easily distracted by columns that do not matter."""
    ramps: float
    """What the piecewise-linear codes are multiplied by."""


STYLES = (
    Style(dropout=0.03, weight_decay=0.3, prior=0, focus=0.2, ramps=1.0),
    Style(dropout=0.3, weight_decay=1.0, prior=0, focus=0.7, ramps=0.5),
    Style(dropout=0.1, weight_decay=0.0, prior=8, focus=0.9, ramps=0.5),
    Style(dropout=0.15, weight_decay=0.5, prior=0.5, focus=0.3, ramps=0.3),
)


class Blend(NamedTuple):
    """The trained networks."""

    ensemble: Ensemble
    shares: Array
    """Each member's weight in the prediction. They add up to 1."""
    noise: Ensemble | None
    """For regression, it predicts the log of each target's squared error."""

    def predict(self, X: Array) -> tuple[Array, Array]:
        """The weighted mean of the members' predictions, and those predictions."""
        each = self.ensemble.predict(X, each=True)
        return np.tensordot(self.shares, each, 1), each


class Recipe:
    """One fit. For regression, the targets are standardised."""

    def __init__(
        self,
        rows: TrainingRows,
        category_counts: list[int],
        outputs: int,
        effort: float,
        random: np.random.Generator,
        placement: dict[str, Any],
    ) -> None:
        """This fits the features. `placement` has keywords for `Network`."""
        self.rows, self.y, self.weights = rows, rows.y, rows.weights
        self.outputs, self.effort, self.random, self.placement = outputs, effort, random, placement
        self._classifies, mixing = rows.y.ndim == 1, np.eye(outputs)
        if outputs > SUMMARY_COLUMNS:
            mixing = random.standard_normal((outputs, SUMMARY_COLUMNS))
        elif self._classifies and outputs == 2:  # The first class follows from the second.
            mixing = mixing[:, 1:]
        summary = mixing[self.y] if self._classifies else self.y @ mixing
        self.features, self.X, self._importances = encode(rows, summary, category_counts, random)
        self._centre = self.X.mean(axis=0, dtype=np.float64)

    def run(self) -> Blend:
        if self.rows.has_few_rows:
            return self._run_on_few_rows()
        # Effort goes in equal parts to more epochs and to more members. A small table gets more
        # members, because they are cheap there and help more.
        count = len(self.X)
        members = self.effort**0.5 * (1 if count > 8000 else 2 if count > 2000 else 3)
        searched, bagged = max(1, round(members)), 2 * max(1, round(2 * members))
        folds = self._folds(searched + bagged)
        search_folds, bag_folds = folds[:searched] * len(STYLES), folds[searched:]

        search = self._trained([style for style in STYLES for _ in range(searched)], search_folds)
        by_style = self._out_of_fold(search, search_folds).reshape(len(STYLES), -1, self.outputs)
        votes = self._votes(by_style, np.concatenate(folds[:searched]))
        # Systematic sampling gives the bag the styles in proportion to their votes.
        chosen = np.searchsorted(votes.cumsum(), (np.arange(bagged) + 0.5) / bagged)
        bag = self._trained([STYLES[i] for i in chosen], bag_folds)

        shares = np.concatenate([np.repeat(votes, searched), np.ones(bagged)])
        shares[search.diverged + bag.diverged] = 0
        noise = None if self._classifies else self._noise(bag, bag_folds)
        return self._blend(search.members + bag.members, shares, noise)

    def _run_on_few_rows(self) -> Blend:
        """No rows can be spared for early stopping, so the members train on all of them."""
        ensemble = self._trained_with_prior([None] * 4)
        noise = None if self._classifies else self._noise_of_few_rows(ensemble)
        return self._blend(ensemble.members, np.ones(len(ensemble)), noise)

    def _trained_with_prior(self, folds: Sequence[Array | None]) -> Ensemble:
        """Each member leaves out its fold. The L2 penalty weakens as the observations grow."""
        ensemble = self._ensemble(STYLES[-1:] * len(folds), HIDDEN[:2])
        epochs, prior = math.ceil(30 + 70 * self.effort), 1.0 if self._classifies else 0.1
        every_row = np.arange(len(self.X))
        ensemble.fit(
            self.X,
            self.y,
            sample_weight=self.weights,
            rows=[None if fold is None else np.delete(every_row, fold) for fold in folds],
            epochs=epochs,
            batch_size=None,
            optimizer=AdamW(Cosine(2 * RATE, epochs), beta2=0.99, weight_decay=0),
            l2=prior / self.rows.counts.sum(),
        )
        return ensemble

    def _noise_of_few_rows(self, trained: Ensemble) -> Ensemble:
        """One variance for each target, by cross-validation."""
        predictions, counts = trained.predict(self.X), self.rows.counts
        if self.rows.groups.any():
            folds = self.rows.folds(10, self.random)
            rows = np.concatenate(folds)
            held_out = self._out_of_fold(self._trained_with_prior(folds), folds)
            # A row that stands for many observations would be in the training rows of any fold.
            predictions[rows] = np.where(counts[rows, None] > 1, predictions[rows], held_out)
        variances = np.average((predictions - self.y) ** 2, axis=0, weights=self.weights)
        # So few errors may be small by luck, so two observations of y's own variance are added.
        return self._constant_noise((counts.sum() * variances + 2) / (counts.sum() + 2))

    def _folds(self, count: int) -> list[Array]:
        """Validation rows for so many members."""
        folds = list[Array]()
        while len(folds) < count:
            folds += self.rows.folds(max(10, len(self.X) // 4000), self.random)
        return folds[:count]

    def _trained(self, styles: list[Style], folds: list[Array]) -> Ensemble:
        count, ensemble = len(self.X), self._ensemble(styles, HIDDEN)
        epochs = math.ceil(
            self.effort**0.5 * min(MOST_EPOCHS, max(FEWEST_EPOCHS, ROWS_SEEN / count))
        )
        strength = min(1, USUAL_ROWS / count)
        batch_size = min(max(16, count // 24), max(128, min(count // 160, 1024)))
        ensemble.fit(
            self.X,
            self.y,
            sample_weight=self.weights,
            validation_rows=folds,
            epochs=epochs,
            patience=max(3, epochs // 3),
            batch_size=batch_size,
            average=max(0, 1 - batch_size / (AVERAGED_SHARE * epochs * count)),
            optimizer=[
                AdamW(
                    WarmUp(Cosine(RATE, epochs), 1),
                    beta2=0.99,
                    weight_decay=style.weight_decay * strength,
                )
                for style in styles
            ],
            dropout=[style.dropout * strength**0.5 for style in styles],
            l2=[style.prior * strength / count for style in styles],
        )
        return ensemble

    def _out_of_fold(self, ensemble: Ensemble, folds: list[Array]) -> Array:
        """Each member's predictions for its own fold, one after another."""
        pairs = zip(ensemble.members, folds, strict=True)
        return np.concatenate([member.predict(self.X[fold]) for member, fold in pairs], dtype=float)

    def _votes(self, predictions: Array, rows: Array) -> AnyArray:
        """Each style's share, by greedy selection (Caruana et al. 2004) from one vote for each."""
        y, weights = self.y[rows], self.weights[rows]

        def loss(votes: Array) -> float:
            blend = np.tensordot(votes / votes.sum(), predictions, 1)
            if self._classifies:
                return float(weights @ -np.log(blend[np.arange(len(y)), y] + 1e-12))
            return float(weights @ ((blend - y) ** 2).sum(axis=1))

        votes = np.ones(len(predictions))
        for _ in range(BLEND_VOTES):
            votes = min(votes + np.eye(len(votes)), key=loss)
        return votes / votes.sum()

    def _noise(self, bag: Ensemble, bag_folds: list[Array]) -> Ensemble:
        """Small networks, fitted to the squared errors on rows that the members did not see."""
        rows = np.concatenate(bag_folds)
        squares = (self._out_of_fold(bag, bag_folds) - self.y[rows]) ** 2
        ensemble = self._constant_noise(np.average(squares, axis=0, weights=self.weights[rows]))
        # A row may be there more than once, and stays on one side of these folds with its group.
        distinct, groups = np.unique(self.rows.groups[rows], return_inverse=True)
        if len(distinct) < NOISE_MEMBERS:
            return ensemble
        folds = [groups % NOISE_MEMBERS == k for k in range(NOISE_MEMBERS)]
        ensemble.fit(
            self.X[rows],
            squares,
            sample_weight=self.weights[rows],
            validation_rows=folds,
            # Twice the normal distribution's loss, for a log variance a and a squared error y.
            loss=Loss(lambda xp, a, y: a + (y + 1e-12) * xp.exp(-a), name="variance"),
            patience=4,
            batch_size=max(16, min(256, len(rows) // 16)),
            optimizer=AdamW(RATE, clip_norm=1.0),
        )
        return ensemble

    def _constant_noise(self, variances: Array) -> Ensemble:
        ensemble = self._ensemble(STYLES[-1:] * NOISE_MEMBERS, (32,))
        for member in ensemble.members:
            member.weights[-1][...] = 0
            member.biases[-1] = np.log(variances + 1e-12)
        return ensemble

    def _ensemble(self, styles: Sequence[Style], hidden: tuple[int, ...]) -> Ensemble:
        loss = "cross_entropy" if self._classifies else "squared_error"
        return Ensemble(
            Network(
                [self._first_layer(style), *hidden, self.outputs],
                ACTIVATION,
                loss,
                seed=int(self.random.integers(2**62)),
                **self.placement,
            )
            for style in styles
        )

    def _first_layer(self, style: Style) -> Scaled:
        """It centres X and scales each column for the style, so that all styles can share one X."""
        sizes = self._importances**style.focus
        first_ramp = len(sizes) - len(self.features.ramp_columns)
        sizes /= np.sqrt(np.mean(sizes[:first_ramp] ** 2))
        sizes[first_ramp:] *= style.ramps
        # Two rows are enough to give `Scaled` any mean and spread.
        return Scaled([self._centre - 1 / sizes, self._centre + 1 / sizes])

    def _blend(self, members: list[Network], shares: Array, noise: Ensemble | None) -> Blend:
        kept = np.flatnonzero(shares)
        ensemble = Ensemble(self._for_predictions(members[i]) for i in kept)
        noise = noise and Ensemble(map(self._for_predictions, noise.members))
        return Blend(ensemble, shares[kept] / shares.sum(), noise)

    def _for_predictions(self, member: Network) -> Network:
        """Without the optimizer's state. In float64, predictions do not depend on the batch."""
        network = Network(member.layers, ACTIVATION, member.loss, dtype="float64", **self.placement)
        network.assign(member)
        return network
