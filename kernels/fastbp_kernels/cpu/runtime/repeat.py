"""The loop of a `Series`, and its copies, in Numba."""

from .primitives import atomic_add, call_entry, doubles_at, integers_at, words_at


def repeat(address: int) -> float:
    """Make a list of calls, in order, a number of times.

    The address points at five integers: the repetitions, the number of calls, the address for their
    results, that of the pool's count of series, and 1 if this one counts. Three more follow for
    each call: its function, the address of its arguments, and the stride of that address from one
    repetition to the next.
    """
    header = integers_at(address)
    times, calls, results = header[0], header[1], doubles_at(header[2])
    atomic_add(header[3], header[4])
    for time in range(times):
        for i in range(calls):
            call = integers_at(address + 40 + 24 * i)
            results[time * calls + i] = call_entry(call[0], call[1] + time * call[2])
    atomic_add(header[3], -header[4])
    return 0.0


def copy(address: int) -> float:
    """The address points at three integers: the destination, the source, and the bytes to copy."""
    arguments = integers_at(address)
    to, source = words_at(arguments[0]), words_at(arguments[1])
    for i in range(arguments[2] // 4):
        to[i] = source[i]
    return 0.0
