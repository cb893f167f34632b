"""The block that is a user's own function of a row."""

from collections.abc import Callable
from typing import Any

from fastbp_kernels.formulas import Quantity, rows
from fastbp_kernels.graph.layers import Layer
from fastbp_kernels.graph.nodes import Value

from .._row_functions import RowFunction
from .blocks import Block, checked_width


class Formula(RowFunction, Block):
    """A first, hidden or last layer of your own, which gives a list of numbers for each row.

    It has no activation and no dropout. If only formulas come after a dense layer, that layer has
    neither, and the network's `output` acts after the formulas. It is traced as a `RowLoss` is, so
    `len(row.a)`, loops and `sum` work.

    Parameters
    ----------
    value : callable
        `value(xp, row)` gives the list. It may read the network's input as `row.x[i]`, the layer
        before it as `row.a[k]`, and `row.constants[name]`.
    n_in : int, optional
        For a first layer, how many columns of X it takes. Those are then its `row.x`, and it has no
        `row.a`.
    name : str, optional
        By which a file asks for it. By default, the name of `value`.

    Examples
    --------
    >>> periodic = fastbp.Formula(lambda xp, row: [xp.sin(row.x[0]), xp.cos(row.x[0])], n_in=1)
    >>> net = fastbp.Network([periodic, 16, 1], "tanh")
    """

    places = "first", "hidden", "last"
    _size_count = 2
    # Two functions cannot be compared, so a formula equals only itself.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, value: Callable[..., Quantity], n_in: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(value, name)
        self.n_in = None if n_in is None else checked_width("Formula's n_in", n_in)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"n_in": self.n_in}

    @property
    def _n_in(self) -> int:
        if self.n_in is None:
            raise ValueError(
                f"{self!r} as a first layer needs n_in, the columns of X that it takes"
            )
        return self.n_in

    def build(self, layer: Layer, A: Value) -> Value:
        """Add the nodes that take A to this block's output."""
        graph, X = layer.graph, A if layer.is_first else layer.X
        if self.n_in not in (None, X.width):
            raise ValueError(f"{self!r} has n_in={self.n_in}, but X has {X.width} columns")
        formula = self.traced(X.width, None if layer.is_first else A.width)
        sources = {"x": X, "a": A}
        if not any(sources.get(table) == A for table, _ in formula.readings):
            needed = "row.x" if layer.is_first else "row.a"
            raise ValueError(f"{self!r} must depend on {needed}, or all before it would be unused")
        places = [
            (layer.constant(index), 0) if table == "constants" else (sources[table], index)
            for table, (index,) in formula.readings
        ]
        return graph.join(
            graph.apply_in_pieces(formula.expression.__call__, *graph.columns(places))
        )

    def traced(self, n_in: int, width: int | None) -> rows.RowFormula:
        """For so many columns of X, and for the `width` of the layer before it, if there is one."""
        formula = self._formula(n_in, width)
        assert formula is not None
        return formula

    def _shapes(self, *sizes: int | None) -> rows.Shapes:
        """A first layer has only an n_in, and so no `row.a`."""
        n_in, width = sizes
        return {"x": (n_in,)} | ({} if n_in and width is None else {"a": (width,)})

    def _trace(self, function: Callable[..., Quantity], *sizes: int | None) -> rows.RowFormula:
        return rows.trace_block(function, self._shapes(*sizes))
