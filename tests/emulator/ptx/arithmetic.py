"""The instructions that compute with numbers, compare them, and convert them."""

import functools
import operator

import numpy as np

from . import floats
from .parsing import TYPES

PREDICATE = TYPES["pred"]

FUNCTIONS = {
    "abs": np.abs,
    "add": np.add,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cos": np.cos,
    "div": np.divide,
    "ex2": np.exp2,
    "lg2": np.log2,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": lambda x: floats.truncated(np.tanh(x), 11),
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
}
"""Those that a card approximates are exact here, but for tanh, which is far the roughest."""

INTEGER_FUNCTIONS = FUNCTIONS | {"rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b}

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}

TO_WHOLE_NUMBER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
DIRECTED = "rz", "rm", "rp"


def per_thread(function, *dtypes):
    """An instruction that writes a function of its other operands, which have these types."""

    def carry_out(threads, result, *sources):
        threads.write(result, function(*map(threads.read, sources, dtypes)))

    return carry_out


def _with_float_modifiers(opcode, function):
    """`ftz` flushes the operands and the result, and `sat` keeps the result between 0 and 1."""
    flushes, saturates = "ftz" in opcode.modifiers, "sat" in opcode.modifiers

    def modified(*operands):
        if flushes:
            result = floats.flushed(function(*map(floats.flushed, operands)))
        else:
            result = function(*operands)
        return floats.saturated(result) if saturates else result

    return modified if flushes or saturates else function


def _arithmetic(opcode):
    if opcode.types[-1][0] in "su":
        return _integer_arithmetic(opcode)
    assert opcode.types[-1] in ("f32", "f32x2", "f64")
    function, dtype = FUNCTIONS[opcode.name], opcode.dtype
    if "NaN" in opcode.modifiers:
        function = {"max": np.maximum, "min": np.minimum}[opcode.name]
    mode = opcode.choice(DIRECTED, "rn")
    if opcode.name in ("fma", "mad") or mode != "rn":
        function = functools.partial(_rounded_once, function, mode)
    function = _with_float_modifiers(opcode, function)
    if opcode.types[-1] == "f32x2":
        function = functools.partial(_on_both_halves, function)
    return per_thread(function, dtype, dtype, dtype)


def _on_both_halves(function, *pairs):
    """Each operand is two float32s in one register of 64 bits."""
    halves = (np.ascontiguousarray(pair).view(np.float32) for pair in pairs)
    return function(*halves).view(np.uint64)


def _rounded_once(function, mode, first, *others):
    """By way of a wider type. For float64 that has too few bits to round in any other mode."""
    if first.dtype == np.float32:
        return floats.to_float32(function(first.astype(np.float64), *others), mode)
    return function(first.astype(np.longdouble), *others).astype(np.float64)


def _integer_arithmetic(opcode):
    assert not opcode.choice(("cc", "sat"))
    function, dtype = INTEGER_FUNCTIONS[opcode.name], opcode.dtype
    if "wide" in opcode.modifiers:
        wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        return per_thread(lambda a, *others: function(a.astype(wide), *others), dtype, dtype, wide)
    if "hi" in opcode.modifiers:
        function = _high_half_of_product
    return per_thread(function, dtype, dtype, dtype)


def _high_half_of_product(a, b, addend=0):
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype) + addend


def _comparison(opcode):
    """A name that ends in "u" holds if either number is NaN, and the others fail."""
    name, dtype = opcode.modifiers[0], opcode.dtype
    assert not opcode.choice(("and", "or", "xor"))
    if dtype.kind != "f":
        return per_thread(COMPARISONS[name], dtype, dtype)

    def compare(a, b):
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return unordered if name == "nan" else ~unordered
        holds = COMPARISONS[name[:2]](a, b)
        return holds | unordered if name.endswith("u") else holds & ~unordered

    return per_thread(_with_float_modifiers(opcode, compare), dtype, dtype)


def _classification(opcode):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    return per_thread(tests[opcode.modifiers[0]], opcode.dtype)


def _selection(opcode):
    dtype = opcode.dtype
    return per_thread(lambda a, b, first: np.where(first, a, b), dtype, dtype, PREDICATE)


def _conversion(opcode):
    target, source = opcode.types
    if target == "bf16x2":
        return per_thread(_two_bfloat16s, opcode.dtype, opcode.dtype)
    if target == "bf16":
        return per_thread(floats.to_bfloat16, opcode.dtype)
    dtype, whole = TYPES[target], TO_WHOLE_NUMBER.get(opcode.choice(TO_WHOLE_NUMBER))

    def convert(x):
        if source == "bf16":
            x = floats.from_bfloat16(x)
        if whole:
            x = whole(x)
        if target == "f32":
            return floats.to_float32(x, opcode.choice(DIRECTED, "rn"))
        if x.dtype.kind == "f" and dtype.kind != "f":
            limits = np.iinfo(dtype)
            x = np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
        return x.astype(dtype)

    assert target != "tf32"
    assert dtype.kind == "f" or "sat" not in opcode.modifiers
    return per_thread(_with_float_modifiers(opcode, convert), opcode.dtype)


def _two_bfloat16s(high, low):
    return floats.to_bfloat16(high).astype(np.uint32) << 16 | floats.to_bfloat16(low)


DECODERS = dict.fromkeys(INTEGER_FUNCTIONS, _arithmetic) | {
    "setp": _comparison,
    "testp": _classification,
    "selp": _selection,
    "cvt": _conversion,
}
