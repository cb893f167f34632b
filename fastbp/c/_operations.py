"""One row's loops as C99. Nothing that a user has named gets into them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.cpu.codegen.expressions import with_sigmoids
from fastbp_kernels.cuda.codegen.elementwise import SPELLINGS
from fastbp_kernels.cuda.codegen.listing import OPERATORS
from fastbp_kernels.formulas.tracing import COMPARISONS, Expression, Instruction, use_counts
from fastbp_kernels.one_row import SHORTEST_CHAIN, Buffer, Member, RowOperations, power_of_two

from ._math import INLINED, definitions, literal

TYPES = {"float32": "float", "float64": "double", "int64": "long long"}

_LOOKUP_SPELLINGS = {
    "and": "{} && {}",
    "xor": "{} ^ {}",
    "mod": "{} % {}",
    "to_integers": "(long long){}",
    "floor": "floor({})",
}
_SPELLINGS = OPERATORS | SPELLINGS | _LOOKUP_SPELLINGS

VECTOR_BYTES, PANEL_BYTES = 32, 512
"""A product's sums fill enough vectors to hide the latency of a multiply-add."""

LONGEST_UNROLLED = 16
"""GCC unrolls a loop this short wholly before it looks for vectors, and then finds none."""


class COperations(RowOperations):
    """Collects the `definitions` that a file's functions share: arrays, and inline functions."""

    lanes = 1

    def __init__(self, members: Sequence[Member], prefix: str) -> None:
        super().__init__(members)
        self.panel, self.real = PANEL_BYTES // self.dtype.itemsize, TYPES[self.dtype.name]
        self.definitions: list[str] = []
        self._prefix = prefix

    def body(self, jacobian: bool) -> tuple[str, int]:
        """The statements of a function of `x` and `out`, and the bytes of its local arrays."""
        self._lines: list[str] = []
        self._arrays: dict[str, int] = {}
        self._depth, self._variables = 1, 0
        n_in, x_dtype = self.plan.n_in, self.plan.row_dtype
        self._line(f"{TYPES[x_dtype.name]} row[{n_in}]; /* A copy, so that out may be x. */")
        with self.loop(n_in) as i:
            self._line(f"row[{i}] = x[{i}];")
        self.emit("row", "out", jacobian)
        arrays = [f"    {self.real} {name}[{width}];" for name, width in self._arrays.items()]
        size = n_in * x_dtype.itemsize + sum(self._arrays.values()) * self.dtype.itemsize
        return "\n".join([*arrays, *self._lines]), size + PANEL_BYTES

    def declare(self, width: int) -> str:
        self._arrays[name := f"a{len(self._arrays)}"] = width
        return name

    def define(self, values: Array) -> str:
        name, kind = f"{self._prefix}_data{len(self.definitions)}", TYPES[values.dtype.name]
        rows = (values[i : i + 6] for i in range(0, len(values), 6))
        numbers = "".join(f"    {', '.join(map(literal, row))},\n" for row in rows)
        self.definitions.append(f"static const {kind} {name}[{len(values)}] = {{\n{numbers}}};\n")
        return name

    @contextmanager
    def loop(self, count: int) -> Iterator[str]:
        # On a small device an int may have only 16 bits.
        i = f"i{self._depth}"
        with self._block(f"for (long {i} = 0; {i} < {count}; {i}++) "):
            yield i

    def load(self, buffer: Buffer, count: int = 1) -> str:
        return (
            _element(buffer) if buffer.dtype == self.dtype else f"({self.real}){_element(buffer)}"
        )

    def store(self, buffer: Buffer, value: str, count: int = 1) -> None:
        self._line(f"{_element(buffer)} = {value};")

    def apply(
        self, expression: Expression, operands: Sequence[Buffer], width: int, summed: bool = False
    ) -> Sequence[Buffer]:
        # An operand may only give the formula its shape, and a compiler would warn of that.
        uses = use_counts(expression)
        for operand in (operand for i, operand in enumerate(operands) if not uses[i]):
            self._line(f"(void){operand.array};")
        return super().apply(with_sigmoids(expression), operands, width)

    @np.errstate(over="ignore")
    def instruction(self, instruction: Instruction, operands: list[str]) -> str:
        op, suffix = instruction.op, "f" if self.real == "float" else ""
        if op == "constant":
            return self.scalar_constant(instruction.value, self.dtype.type)
        if op in INLINED:
            needed = definitions(self._prefix, op, 8 * self.dtype.itemsize)
            self.definitions += [text for text in needed if text not in self.definitions]
            return self._let(self.real, f"{self._prefix}_{op}({operands[0]})")
        if op == "abs" or op not in _SPELLINGS:
            return self._let(self.real, f"{'fabs' if op == 'abs' else op}{suffix}({operands[0]})")
        return self.scalar(op, operands, self.dtype.type)

    def reduction(self, op: str, terms: Iterable[tuple[str, int]]) -> str:
        total = self._let(self.real, "0" if op == "sum" else "-INFINITY")
        for term, _ in terms:
            combined = _SPELLINGS["add" if op == "sum" else "maximum"].format(total, term)
            self._line(f"{total} = {combined};")
        return total

    def scalar(self, op: str, operands: list[str], dtype: type) -> str:
        kind = "int" if op in {*COMPARISONS, "and"} else TYPES[np.dtype(dtype).name]
        return self._let(kind, _SPELLINGS[op].format(*operands))

    def scalar_constant(self, value: Array, dtype: type) -> str:
        text = literal(dtype(value))
        return f"({text})" if text.startswith("-") else text

    def load_scalar(self, buffer: Buffer) -> str:
        return f"(double){_element(buffer)}"

    def packed(self, panels: Array) -> Array:
        width = panels.shape[-1]
        return np.pad(panels, [(0, 0)] * (panels.ndim - 1) + [(0, self._padded(width) - width)])

    def multiply(self, A: Buffer, W: Buffer, b: Buffer | None, Z: Buffer) -> None:
        """A compiler may not reorder a sum, so where outputs are few each has several chains."""
        padded = self._padded(Z.width)
        chains = 1 << (
            max(1, min(self.panel // padded, A.width // SHORTEST_CHAIN)).bit_length() - 1
        )
        sums, (steps, rest) = Buffer("sums", self.dtype, chains * padded), divmod(A.width, chains)

        def step_each(count: int, A: Buffer, W: Buffer) -> None:
            with self._vectorised(count, padded == 1) as k, self._vectorised(padded) as j:
                total, weight = (_element(each.at(k, padded).at(j)) for each in (sums, W))
                self._line(f"{total} += {self.load(A.at(k))} * {weight};")

        with self._block(f"/* From {A.width} inputs to {Z.width} outputs. */ "):
            self._line(f"{self.real} sums[{sums.width}] = {{0}};")
            with self.loop(steps) as i:
                step_each(chains, A.at(i, chains), W.at(i, sums.width))
            if rest:
                step_each(rest, A.at(steps, chains), W.at(steps, sums.width))
            with self.loop(Z.width) as j:
                terms = [sums.at(k, padded) for k in range(chains)] + ([b] if b else [])
                self.store(Z.at(j), " + ".join(_element(term.at(j)) for term in terms))

    def _padded(self, width: int) -> int:
        """The outputs fill whole vectors, so that no loop is left over for the last few."""
        return width + -width % min(VECTOR_BYTES // self.dtype.itemsize, power_of_two(width))

    def _vectorised(self, count: int, is_innermost: bool = True) -> AbstractContextManager[Any]:
        if is_innermost and 1 < count <= LONGEST_UNROLLED:
            self._line(f"#pragma GCC unroll {count // 2}")
        return self._repeated(count)

    def _let(self, kind: str, expression: str) -> str:
        self._variables += 1
        self._line(f"{kind} v{self._variables} = {expression};")
        return f"v{self._variables}"

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self._line(opening + "{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)


def _element(buffer: Buffer) -> str:
    terms = [str(buffer.start)] * (buffer.start > 0)
    terms += [i if factor == 1 else f"{factor} * {i}" for i, factor in buffer.indices]
    return f"{buffer.array}[{' + '.join(terms).replace('+ -1 *', '-') or 0}]"
