"""Every register blocking, in a form that this CPU runs: LLVM splits vectors that are too wide."""

from fastbp_kernels.cpu.codegen.target import BLOCKINGS, describe, host

TARGETS = {name: host()._replace(blocking=blocking) for name, blocking in BLOCKINGS.items()}
if host().is_x86:
    TARGETS["sse2"] = describe(host().triple, "x86-64", "")


PLATFORMS = [
    ("x86_64-unknown-linux-gnu", "haswell", "+avx"),
    ("x86_64-pc-windows-msvc", "haswell", "+avx"),
    ("x86_64-apple-darwin", "haswell", "+avx"),
    ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    ("aarch64-pc-windows-msvc", "generic", "+neon"),
    ("arm64-apple-darwin", "apple-m1", "+neon"),
]
