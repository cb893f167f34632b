"""The loop of a `Series`, and its copies, in Numba."""

from .primitives import call_entry, doubles_at, integers_at, words_at


def repeat(address: int) -> float:
    """Make a list of calls, in order, a number of times.

    The address points at three integers: the repetitions, the number of calls, and the address for
    their results. Three more follow for each call: its function, the address of its arguments, and
    the stride of that address from one repetition to the next.
    """
    header = integers_at(address)
    times, calls, results = header[0], header[1], doubles_at(header[2])
    for time in range(times):
        for i in range(calls):
            call = integers_at(address + 24 * (i + 1))
            results[time * calls + i] = call_entry(call[0], call[1] + time * call[2])
    return 0.0


def copy(address: int) -> float:
    """The address points at three integers: the destination, the source, and the bytes to copy."""
    arguments = integers_at(address)
    to, source = words_at(arguments[0]), words_at(arguments[1])
    for i in range(arguments[2] // 4):
        to[i] = source[i]
    return 0.0
