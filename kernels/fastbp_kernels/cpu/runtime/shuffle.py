"""The order of an epoch's rows, in Numba."""

import numpy as np

from .primitives import integers_at, minimum


def shuffle(address: int) -> float:
    """Write a random permutation: Fisher–Yates from the inside out, driven by SplitMix64.

    At the address are that of the result, its length, the seed, and the address of the items to
    shuffle, or 0 for the numbers from 0 up.
    """
    arguments = integers_at(address)
    order, count, state = integers_at(arguments[0]), arguments[1], np.uint64(arguments[2])
    items, has_items = integers_at(arguments[3]), arguments[3] != 0

    # Draw the places first: by itself, that loop runs in vectors.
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
