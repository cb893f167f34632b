"""The instructions that move values between registers, threads and memory, and the barriers."""

import numpy as np

from .arithmetic import per_thread
from .parsing import TYPES
from .threads import WARP, WINDOW_BITS, WINDOWS

WORD, HALF = TYPES["u32"], TYPES["u16"]

_atomics_order = np.random.default_rng(0)


def _space(opcode):
    """None for a generic address. `shared::cta` is the same as `shared`."""
    spaces = (modifier.partition("::")[0] for modifier in opcode.modifiers)
    return next((space for space in spaces if space in (*WINDOWS, "const")), None)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _elements(threads, space, address, dtype, count, writes):
    """As `Threads.access`, for `count` elements of `dtype`, and in those in place of bytes."""
    for some, memory, offsets in threads.access(space, address, count * dtype.itemsize, writes):
        yield some, memory.view(dtype), offsets // dtype.itemsize


def _load(opcode):
    space, dtype = _space(opcode), opcode.dtype

    def load(threads, results, address):
        results = _listed(results)
        if space == "param" and address.base[0] != "%":
            # Every kernel starts with many of these, in which all threads read the same.
            for result, value in zip(results, threads.arguments_from(address, dtype), strict=False):
                threads.write(result, value.repeat(threads.count))
            return
        values = np.zeros((len(results), threads.count), dtype)
        for some, memory, starts in _elements(threads, space, address, dtype, len(results), False):
            for i, own in enumerate(values):
                own[some] = memory[i:][starts]
        for result, own in zip(results, values, strict=True):
            threads.write(result, own)

    return load


def _store(opcode):
    space, dtype = _space(opcode), opcode.dtype

    def store(threads, address, sources):
        sources = _listed(sources)
        for some, memory, starts in _elements(threads, space, address, dtype, len(sources), True):
            for i, source in enumerate(sources):
                memory[i:][starts] = threads.read(source, dtype)[some]

    return store


def _atomic_addition(opcode):
    """The threads add in a random order. The value that `atom` should return is left as garbage."""
    assert "add" in opcode.modifiers
    space, dtype = _space(opcode), opcode.dtype

    def add(threads, *operands):
        address, source = operands[-2:]
        for some, memory, starts in _elements(threads, space, address, dtype, 1, True):
            order = _atomics_order.permutation(len(starts))
            np.add.at(memory, starts[order], threads.read(source, dtype)[some][order])

    return add


def _move(opcode):
    """A list of registers stands for the parts of one value, the lowest first."""
    dtype = opcode.dtype

    def move(threads, result, source):
        if isinstance(source, list):
            part = np.dtype(f"u{dtype.itemsize // len(source)}")
            parts = np.stack([threads.read(each, part) for each in source], axis=1)
            threads.write(result, parts.view(dtype)[:, 0])
        elif isinstance(result, list):
            whole = np.ascontiguousarray(threads.read(source, dtype))
            parts = whole.view(f"u{dtype.itemsize // len(result)}").reshape(threads.count, -1)
            for register, values in zip(result, parts.T, strict=True):
                threads.write(register, values)
        else:
            threads.write(result, threads.read(source, dtype))

    return move


def _address_conversion(opcode):
    space = _space(opcode)
    window = np.uint64(0 if space == "const" else WINDOWS.index(space) << WINDOW_BITS)
    if "to" in opcode.modifiers:
        return per_thread(lambda generic: generic - window, opcode.dtype)
    return per_thread(lambda offset: offset + window, opcode.dtype)


def _shuffle(opcode):
    mode = opcode.choice(("bfly", "idx", "up", "down"))

    def shuffle(threads, results, source, selector, limits, members):
        lane, selector = threads.place % WARP, threads.read(selector, WORD) % WARP
        limits = threads.read(limits, TYPES["s32"])
        # The bits of `segment` are those that all the lanes of a part of the warp share.
        segment = limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        other = {
            "bfly": lane ^ selector,
            "idx": lane & segment | selector & ~segment,
            "up": lane - selector,
            "down": lane + selector,
        }[mode]
        is_in_range = other >= bound if mode == "up" else other <= bound
        origin = threads.index + np.where(is_in_range, other - lane, 0)
        value, _, predicate = results.partition("|")
        threads.write(value, threads.read(source, WORD)[origin])
        if predicate:
            threads.write(predicate, is_in_range)

    return shuffle


def _matrix_elements(threads, opcode, address, count, writes):
    """Shared memory as 16-bit elements, and for each of `count` 8×8 matrices, their places.

    Each eight lanes give the addresses of one matrix's rows. The places come in the order in
    which the warps' registers hold the elements, two to a thread.
    """
    assert threads.active is None
    assert "m8n8" in opcode.modifiers
    givers = threads.place % WARP < 8 * count
    memory, rows = threads.locate("shared", threads.addresses(address)[givers], 16, givers, writes)
    places = rows.reshape(-1, count, 8, 1) // 2 + np.arange(8)
    if "trans" in opcode.modifiers:
        places = places.swapaxes(2, 3)
    return memory.view(HALF), places.swapaxes(0, 1).reshape(count, -1)


def _matrix_load(opcode):
    def load(threads, results, address):
        results = _listed(results)
        memory, places = _matrix_elements(threads, opcode, address, len(results), writes=False)
        for result, own in zip(results, places, strict=True):
            threads.write(result, memory[own].view(WORD))

    return load


def _matrix_store(opcode):
    def store(threads, address, sources):
        sources = _listed(sources)
        memory, places = _matrix_elements(threads, opcode, address, len(sources), writes=True)
        for source, own in zip(sources, places, strict=True):
            memory[own] = np.ascontiguousarray(threads.read(source, WORD)).view(HALF)

    return store


def nothing(threads, *operands):
    """For an instruction that only orders what is in order here anyway."""


def _barrier(opcode):
    assert "sync" in opcode.modifiers
    return nothing if "warp" in opcode.modifiers else lambda threads, _: threads.races.barrier()


def _fence(opcode):
    return (lambda threads: threads.races.proxy_fence()) if "proxy" in opcode.modifiers else nothing


DECODERS = {
    "ld": _load,
    "st": _store,
    "atom": _atomic_addition,
    "red": _atomic_addition,
    "mov": _move,
    "cvta": _address_conversion,
    "shfl": _shuffle,
    "ldmatrix": _matrix_load,
    "stmatrix": _matrix_store,
    "bar": _barrier,
    "barrier": _barrier,
    "fence": _fence,
}
