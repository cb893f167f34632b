"""What a block is built from, and the forward pass through a list of blocks."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from ..formulas import Namespace, Quantity, dropout
from ..formulas.activations import EXP, IDENTITY, SIN, ActivationFormula
from .builder import Builder
from .indexing import Indexing, Nonzeros
from .nodes import Coefficient, Count, Forward, Lookup, Read, Value
from .slots import Aside, Initialiser, Role, Slot, constant, uniform

SIREN_FREQUENCY = 30
"""ω₀ of Sitzmann et al. 2020. Here it is part of the first layer's initial weights."""

WIDE = 4096
"""With more columns than this, X is likely to be sparse, so the first W is stored column-major.
Each nonzero of X then reads contiguous weights, and no call has to repack them."""


Constants: TypeAlias = tuple[tuple[str, float], ...]
"""The name and the first value of each number that learns, but belongs to no layer."""


class Buildable(Protocol):
    def build(self, layer: "Layer", A: Value) -> Value:
        """Add the nodes that take A to this block's output."""

    def __hash__(self) -> int: ...


class LayerEntry(NamedTuple):
    """One of a network's `layers`."""

    block: Buildable
    activation: ActivationFormula = IDENTITY
    is_output: bool = False
    """Whether it gives only Z. The loss or the prediction applies the last entry's activation."""


class Scaling(NamedTuple):
    """A last layer whose output is Z × spread + mean."""

    Z: Value
    mean: Value
    spread: Value


class ForwardPass:
    """The nodes from X to the last layer's Z, and the slots that they use."""

    def __init__(
        self,
        n_in: int,
        entries: Sequence[LayerEntry],
        rates: Sequence[float] = (),
        sparse: bool = False,
        constants: Constants = (),
    ) -> None:
        """`rates` has a rate of dropout for each layer with an activation, or is empty.

        With a `sparse` X, the product that takes it is a lookup.
        """
        self.graph, self.sparse = Builder(), sparse
        self.slots: list[Slot] = []
        self.dense_layers, self.hidden_units = 0, 0
        self.rates = iter(rates)
        self._constants = {
            name: Slot(f"constants.{name}", (1,), Role.FREE, len(entries), constant(value))
            for name, value in constants
        }
        self.X = A = self.graph.value(Read("X"), n_in)
        self.scaling: Scaling | None = None
        self.Zs: list[Value] = []
        """For each entry, the input of its activation or its scaling, or else its output."""
        self.As: list[Value] = []
        for place, entry in enumerate(entries):
            layer = Layer(self, place, entry)
            A = entry.block.build(layer, A)
            self.Zs.append(layer.activated.get(A, A))
            self.As.append(A)
        self.slots += self._constants.values()

    def constant(self, name: str) -> Value:
        if name not in self._constants:
            known = ", ".join(map(repr, self._constants)) or "none"
            raise ValueError(
                f"row.constants[{name!r}] is read, but the network's constants are {known}: pass "
                f"constants={{{name!r}: first_value}} when you make it"
            )
        return self.graph.parameter(self._constants[name].name, 1)


class Layer:
    """What one block may add to a network."""

    def __init__(self, network: ForwardPass, place: int, entry: LayerEntry) -> None:
        self._network, self._place, self._activation = network, place, entry.activation
        self.graph, self.is_first, self._is_output = network.graph, place == 0, entry.is_output
        self.X, self.constant = network.X, network.constant
        self.activated: dict[Value, Value] = {}
        self._prefix = f"layers.{place}"
        self.column = 0
        """In a first layer, the first of the columns of X that the block takes."""

    def part(self, number: int, column: int) -> "Layer":
        """The layer as one block of a list of first blocks sees it."""
        part = copy.copy(self)
        part._prefix, part.column = f"{self._prefix}.{number}", column
        return part

    def apply(self, function: Callable[..., Quantity], *operands: Value) -> Value:
        """`function(xp, *operands)`, element by element. `xp.sum` adds along a row."""

        def formula(xp: Namespace, *symbols: Quantity) -> tuple[Quantity]:
            return (function(xp, *symbols),)

        return self.graph.apply(formula, *operands)[0]

    def parameter(self, name: str, width: int, initial: object, role: Role = Role.FREE) -> Value:
        """A number for each unit, for formulas to read."""
        return self.graph.parameter(self.slot(name, (width,), role, constant(initial)), width)

    def slot(self, name: str, shape: tuple[int, ...], role: Role, initialise: Initialiser) -> str:
        return self._declare(f"{self._prefix}.{name}", shape, role, initialise)

    def lookup(self, table: str, indexing: Indexing, width: int, X: Value | None = None) -> Value:
        """The weighted sum of the rows of the slot `table` that X selects, or the given `X`."""
        return self.graph.value(Lookup(table, indexing, inputs=(X or self.X,)), width)

    def linear(self, A: Value, width: int, gain: float = 1) -> Value:
        """A Wᵀ + b. W starts with Glorot's variance times `gain`, and b at zero."""
        return self._product(A, width, _glorot(A.width, width, gain), constant(0))

    def dense(self, A: Value, width: int) -> Value:
        """f(A Wᵀ + b), followed by any dropout. The output layer gives only Z."""
        network, f = self._network, self._activation
        weights = (
            _glorot(A.width, width, f.gain) if f is not SIN else uniform(math.sqrt(6 / A.width))
        )
        # With biases of zero, every hidden unit's edge would pass through the origin.
        biases = constant(0) if self._is_output else Aside(uniform(A.width**-0.5))
        if f is SIN and not network.dense_layers:
            weights, biases = uniform(SIREN_FREQUENCY / A.width), uniform(math.pi)
        Z = self._product(A, width, weights, biases)
        return Z if self._is_output else self.activate(Z)

    def scale_output(self, Z: Value, mean: Value, spread: Value, varies: Value | None) -> Value:
        """Z × spread + mean. A built-in loss then compares Z with the standardised targets.

        In a column where `varies` is 0, the output is just the mean. Before an exponential, it is
        Z + log(spread) instead, and the targets are not centred.
        """
        kept = Z if varies is None else self.apply(lambda xp, z, varies: z * varies, Z, varies)
        if self._activation is EXP:
            self._network.scaling = Scaling(kept, self.graph.number(0), spread)
            A = self.apply(lambda xp, z, spread: z + xp.log(spread), kept, spread)
        else:
            self._network.scaling = Scaling(kept, mean, spread)
            A = self.apply(lambda xp, z, mean, spread: z * spread + mean, kept, mean, spread)
        self.activated[A] = Z
        return A

    def activate(self, Z: Value) -> Value:
        """f(Z), and then any dropout."""
        network, graph = self._network, self.graph
        (A,) = graph.apply(self._activation.activate, Z)
        self.activated[A] = Z
        if rate := next(network.rates, 0):
            (A,) = graph.apply(
                dropout.drop,
                A,
                graph.value(Read("places"), 1),
                graph.value(Coefficient("first"), 1),
                graph.value(Count(network.hidden_units), A.width),
                graph.value(Coefficient("key"), 1),
                graph.number(rate),
            )
        network.hidden_units += A.width
        return A

    def _product(self, A: Value, width: int, weights: Initialiser, biases: Initialiser) -> Value:
        network, number = self._network, self._network.dense_layers
        network.dense_layers += 1
        takes_X, shape = A is network.X, (width, A.width)
        transposed = takes_X and A.width > WIDE and width > 1
        W = self._declare(f"weights.{number}", shape, Role.PENALISED, weights, transposed)
        b = self._declare(f"biases.{number}", (width,), Role.FREE, biases)
        if takes_X and network.sparse:
            return self.graph.value(Lookup(W, Nonzeros(), b, inputs=(A,)), width)
        return self.graph.value(Forward(W, b, inputs=(A,)), width)

    def _declare(
        self,
        name: str,
        shape: tuple[int, ...],
        role: Role,
        initialise: Initialiser,
        transposed: bool = False,
    ) -> str:
        slot = Slot(name, shape, role, self._place, initialise, transposed=transposed)
        self._network.slots.append(slot)
        return name


def _glorot(n_in: int, n_out: int, gain: float) -> Initialiser:
    return uniform(math.sqrt(6 * gain / (n_in + n_out)))
