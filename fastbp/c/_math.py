"""The activations' functions as C, written out from the CPU backend's own vector math.

A compiler cannot vectorise a call of `tanhf`, but it can vectorise these once it has inlined them.
"""

import dataclasses
from typing import Any

import numpy as np

from fastbp_kernels.cpu.codegen import vector_math

INLINED = frozenset({"erf", "exp", "expm1", "sigmoid", "tanh"})

_TYPES = {32: ("float", "unsigned int", "f"), 64: ("double", "unsigned long long", "")}

_BITS = """\
#ifdef __UINT{bits}_TYPE__
typedef __UINT{bits}_TYPE__ {prefix}_word;
#else
typedef {word} {prefix}_word;
#endif
typedef union {{ {real} number; {prefix}_word bits; }} {prefix}_bits;
typedef char {prefix}_sizes_must_match[sizeof({real}) == sizeof({prefix}_word) ? 1 : -1];
"""

_SHIFTED = """\
static inline {real} {prefix}_shifted({real} x, int count)
{{
    {prefix}_bits u = {{x}};
    u.bits <<= count;
    return u.number;
}}
"""

_WHERE = """\
/* With a branch here, a loop would be vectorised only for a CPU that has masks. */
static inline {real} {prefix}_where(int condition, {real} x, {real} y)
{{
    {prefix}_bits u = {{x}}, v = {{y}};
    {prefix}_word mask = -({prefix}_word)condition;
    u.bits = (u.bits & mask) | (v.bits & ~mask);
    return u.number;
}}
"""


def definitions(prefix: str, op: str, bits: int) -> list[str]:
    """What all these functions share, and then the function `prefix_op`."""
    (real, word, _), lines = _TYPES[bits], list[str]()
    result = vector_math.FUNCTIONS[op](_Number("x", bits, prefix, lines))
    body = "".join(f"    {line}\n" for line in [*lines, f"return {result};"])
    shared = [_BITS, _WHERE, *[_SHIFTED] * (f"{prefix}_shifted(" in body)]
    return [
        *(text.format(prefix=prefix, real=real, word=word, bits=bits) for text in shared),
        f"static inline {real} {prefix}_{op}({real} x)\n{{\n{body}}}\n",
    ]


def literal(number: np.floating[Any]) -> str:
    """With the fewest digits that give the same number again."""
    if not np.isfinite(number):
        return "NAN" if np.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    if number.dtype == np.float32:
        return f"{float(np.format_float_scientific(number))!r}f"
    return repr(number.item())


def _operator(template: str) -> Any:
    return lambda *operands: operands[0].let(template, *operands)


@dataclasses.dataclass(frozen=True)
class _Number:
    """It has the methods of a `Vector` that those functions use. Each adds a line of C."""

    text: str
    bits: int
    prefix: str
    lines: list[str]

    __add__, __sub__, __mul__, __truediv__ = (_operator(f"{{}} {sign} {{}}") for sign in "+-*/")
    multiply_add = _operator("{} * {} + {}")
    at_least = _operator("{prefix}_where({0} < {1}, {1}, {0})")
    at_most = _operator("{prefix}_where({0} > {1}, {1}, {0})")
    replace = _operator("{prefix}_where({1}, {2}, {0})")

    def __str__(self) -> str:
        return self.text

    def __gt__(self, other: float) -> "_Number":
        return dataclasses.replace(self, text=f"{self} > {self.constant(other)}")

    def constant(self, value: float) -> "_Number":
        number = np.float32(value) if self.bits == 32 else np.float64(value)
        return dataclasses.replace(self, text=literal(number))

    def intrinsic(self, name: str, *others: "_Number") -> "_Number":
        arguments = ", ".join(["{}"] * (1 + len(others)))
        return self.let(f"{name}{_TYPES[self.bits][2]}({arguments})", self, *others)

    def bits_shifted_left(self, count: int) -> "_Number":
        return self.let(f"{self.prefix}_shifted({self}, {count})")

    def let(self, template: str, *operands: "_Number | float") -> "_Number":
        terms = (x if isinstance(x, _Number) else self.constant(x) for x in operands)
        name = f"v{len(self.lines)}"
        self.lines.append(
            f"{_TYPES[self.bits][0]} {name} = {template.format(*terms, prefix=self.prefix)};"
        )
        return dataclasses.replace(self, text=name)
