"""The order of an epoch's rows, in Numba."""

import numpy as np

from .primitives import integers_at, minimum


def shuffle(address: int) -> float:
    """Write a random permutation: Fisher–Yates from the inside out, driven by SplitMix64.

    The address points at four integers: the result's address, its length, the seed, and the address
    of the items to shuffle. If that is 0, the items are 0, 1, 2 and so on.
    """
    arguments = integers_at(address)
    order, count, state = integers_at(arguments[0]), arguments[1], np.uint64(arguments[2])
    items, has_items = integers_at(arguments[3]), arguments[3] != 0

    # The random positions are drawn in a loop of their own, which LLVM can vectorise.
    for i in range(count):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        order[i] = minimum(i, np.int64(np.int64(bits >> np.uint64(11)) * 2.0**-53 * (i + 1)))
    for i in range(count):
        j = order[i]
        order[i] = order[j]
        order[j] = items[i] if has_items else i
    return 0.0
