"""`mma` and `wgmma`, which multiply tiles of bfloat16 or tf32 and add them to float32 sums.

Each four lanes of a warp hold one row of a fragment, which has eight rows of 16 bytes. The products
are exact, and their sum is truncated, as measurements of tensor cores have found.
"""

import functools

import numpy as np

from . import floats
from .parsing import TYPES
from .threads import WARP
from .transfers import nothing

WARP_GROUP = 4 * WARP
DEPTH_BYTES = 32
"""Of each row of A, and each column of B."""


def _numbers(bits):
    if bits.itemsize == 2:
        return floats.from_bfloat16(bits).astype(np.float64)
    return floats.truncated(bits.view(np.float32), floats.TF32_BITS).astype(np.float64)


def _fragments(threads, registers, element):
    """With the axes register, warp, row and column."""
    words = np.array([threads.read(register, TYPES["u32"]) for register in registers])
    return _numbers(words.view(element)).reshape(len(registers), threads.count // WARP, 8, -1)


def _left_factor(threads, registers, element):
    """Each warp's 16 rows. The four fragments go down first, and then across."""
    fragments = _fragments(threads, registers, element)
    _, warps, _, columns = fragments.shape
    return (
        fragments.reshape(2, 2, warps, 8, -1)
        .transpose(2, 1, 3, 0, 4)
        .reshape(warps, 16, 2 * columns)
    )


def _accumulate(threads, results, products, addends):
    """`products` has 16 rows for each warp. A thread holds pairs of neighbours, 8 rows apart."""
    warps, columns = threads.count // WARP, products.shape[-1]
    by_register = products.reshape(warps, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    exact = by_register.reshape(len(results), threads.count) + addends
    for result, sums in zip(results, floats.truncated(exact, 23).astype(np.float32), strict=True):
        threads.write(result, sums)


def _sums(threads, registers):
    return np.array([threads.read(register, TYPES["f32"]) for register in registers])


def _element(opcode):
    assert opcode.types[:3] in (["f32", "bf16", "bf16"], ["f32", "tf32", "tf32"])
    return TYPES[opcode.types[1]]


def _warp_product(opcode):
    element = _element(opcode)
    assert f"m16n8k{DEPTH_BYTES // element.itemsize}" in opcode.modifiers

    def multiply(threads, results, a, b, addends):
        assert threads.active is None
        B_transposed = np.concatenate(_fragments(threads, b, element), axis=2)
        products = _left_factor(threads, a, element) @ B_transposed.mT
        _accumulate(threads, results, products, _sums(threads, addends))

    return multiply


def _warp_group_product(opcode):
    """It finishes at once, so `wgmma.fence`, `commit_group` and `wait_group` do nothing."""
    if "mma_async" not in opcode.modifiers:
        return nothing
    element = _element(opcode)

    def multiply(threads, results, a, b, adds, sign_of_a, sign_of_b, *transposes):
        assert threads.active is None
        assert sign_of_a == sign_of_b == "1"
        # Only a bfloat16 factor in shared memory has an operand that may transpose it.
        transposes_a, transposes_b = (flag == "1" for flag in ("0", "0", *transposes)[-2:])
        if isinstance(a, list):
            A = _left_factor(threads, a, element).reshape(threads.count // WARP_GROUP, 64, -1)
        else:
            A = _shared_factor(threads, a, 64, element, transposes_a)
        B_transposed = _shared_factor(threads, b, 2 * len(results), element, transposes_b)
        addends = np.where(threads.read(adds, TYPES["pred"]), _sums(threads, results), 0)
        _accumulate(threads, results, A @ B_transposed.mT, addends)

    return multiply


def _shared_factor(threads, descriptor, rows, element, is_transposed):
    """Each warp group's matrix, with the depth along its last axis."""
    descriptors = threads.read(descriptor, TYPES["u64"])[::WARP_GROUP].tolist()
    addresses = np.array(
        [_addresses(d, rows, element.itemsize, is_transposed) for d in descriptors]
    )
    # The first thread of a group stands for it. A write by that warp needs a fence all the same.
    readers = threads.index[::WARP_GROUP, None, None]
    memory, starts = threads.locate("shared", addresses, element.itemsize, readers, writes=False)
    threads.races.check_fenced(starts)
    return _numbers(memory.view(element)[starts // element.itemsize])


@functools.lru_cache(maxsize=4096)
def _addresses(descriptor, rows, element_size, is_transposed):
    """Of each element of the matrix that a descriptor describes.

    It is stored in blocks of eight lines, each line `width` bytes long. The lines run along the
    depth, or if it is transposed, across it.
    """
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    line, place = np.indices((rows, DEPTH_BYTES // element_size))
    if is_transposed:
        line, place = place, line
        if width == 16:
            leading, stride = stride, leading
    block_along, byte = np.divmod(place * element_size, width)
    addresses = start + line // 8 * stride + block_along * leading + line % 8 * width + byte
    # Swizzling exchanges the 16-byte pieces of a line, so that a column is spread over the banks.
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


DECODERS = {"mma": _warp_product, "wgmma": _warp_group_product}
