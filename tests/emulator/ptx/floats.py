"""The formats and roundings that NumPy lacks."""

import numpy as np

TF32_BITS = 10
"""After the point."""


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(x):
    """The bits of the nearest. A tie goes to the even one."""
    bits = x.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FFF, nearest).astype(np.uint16)


def truncated(x, bits):
    """With only so many bits after the point."""
    dropped = np.finfo(x.dtype).nmant - bits
    return (x.view(f"u{x.itemsize}") >> dropped << dropped).view(x.dtype)


def to_float32(x, mode):
    """Rounded to nearest ("rn"), to zero ("rz"), down ("rm") or up ("rp")."""
    nearest = x.astype(np.float32)
    if mode == "rn":
        return nearest
    went_too_far, towards = {
        "rz": (abs(nearest) > abs(x), 0),
        "rm": (nearest > x, -np.inf),
        "rp": (nearest < x, np.inf),
    }[mode]
    return np.where(went_too_far, np.nextafter(nearest, np.float32(towards)), nearest)


def flushed(x):
    """With zeros for subnormal numbers."""
    if x.dtype != np.float32:
        return x
    return x * ~(abs(x) < np.float32(2.0**-126))


def saturated(x):
    return np.clip(np.nan_to_num(x), 0, 1)
