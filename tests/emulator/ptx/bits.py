"""The instructions that work on bits and bytes."""

import numpy as np

from .arithmetic import per_thread
from .parsing import TYPES

WORD = TYPES["u32"]


def _of_its_type(function):
    """For an instruction with no modifier but its type, which its first operands have."""

    def decode(opcode):
        assert len(opcode.modifiers) == 1
        return per_thread(function, *[opcode.dtype] * 3)

    return decode


def _shift(opcode):
    """As in NumPy, a shift by the whole width or more leaves only the sign, if any."""
    shift, dtype = {"shl": np.left_shift, "shr": np.right_shift}[opcode.name], opcode.dtype
    return per_thread(lambda x, by: shift(x, np.minimum(by, 64).astype(dtype)), dtype, WORD)


def _funnel_shift(opcode):
    def shift(low, high, by):
        by = by & 31 if "wrap" in opcode.modifiers else np.minimum(by, 32)
        both = high.astype(np.uint64) << 32 | low
        return (both << by >> 32 if "l" in opcode.modifiers else both >> by).astype(WORD)

    return per_thread(shift, WORD, WORD, WORD)


def _field_extraction(opcode):
    dtype = opcode.dtype

    def extract(x, start, length):
        # Shifting the field to the top and back extends its sign, if the type has one.
        spare = (8 * dtype.itemsize - length).astype(dtype)
        return x >> start.astype(dtype) << spare >> spare

    return per_thread(extract, dtype, WORD, WORD)


def _field_insertion(opcode):
    dtype = opcode.dtype

    def insert(field, x, start, length):
        start = start.astype(dtype)
        mask = (dtype.type(1) << length.astype(dtype)) - 1 << start
        return x & ~mask | field << start & mask

    return per_thread(insert, dtype, dtype, WORD, WORD)


def _permute(low, high, selector):
    """Each four bits of the selector pick one of eight bytes, or with their top bit its sign."""
    both, result = high.astype(np.uint64) << 32 | low, 0
    for place in range(4):
        choice = selector >> 4 * place
        byte = (both >> 8 * (choice & 7)).astype(WORD) & 0xFF
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _leading_zeros(x):
    return np.array([8 * x.itemsize - each.bit_length() for each in x.tolist()], WORD)


DECODERS = {
    "and": _of_its_type(np.bitwise_and),
    "or": _of_its_type(np.bitwise_or),
    "xor": _of_its_type(np.bitwise_xor),
    "not": _of_its_type(np.invert),
    "prmt": _of_its_type(_permute),
    "clz": _of_its_type(_leading_zeros),
    "popc": _of_its_type(lambda x: np.bitwise_count(x).astype(WORD)),
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _field_extraction,
    "bfi": _field_insertion,
}
