"""From a kernel's source to a cubin, by way of the disk cache, with no GPU or C compiler."""

import functools
import hashlib
import json
import linecache
import re
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from ...cache import cached
from .triton_source import NAME, Kernel


class GpuTarget(NamedTuple):
    """What the compiler has to know of a card."""

    capability: int
    """The compute capability, such as 90 for sm_90."""
    shared_limit: int
    """The most bytes of shared memory that one program may have."""
    driver: int
    """The newest major version of CUDA that the driver supports."""


class Binary(NamedTuple):
    """A compiled kernel, and what it needs."""

    cubin: bytes
    shared_bytes: int
    spilled_bytes: int
    """For each thread."""
    tensor_columns: int
    """Of tensor memory, which only sm_100 and its kin have."""
    scratch_bytes: int
    """Of global memory, which Triton's own launcher would allocate."""


def _define(kernel: Kernel) -> Any:
    """The kernel as a `triton.jit` function."""
    import triton

    from . import tile_math

    source = kernel.source
    # Triton reads a function's text through `inspect`.
    file = f"<fastbp kernel {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": triton.language, "tile_math": tile_math}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[NAME])


def translate(kernel: Kernel, capability: int) -> Any:
    """Triton's compiled kernel, for its PTX and its metadata."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import ptx_get_version
    from triton.compiler import ASTSource

    source = ASTSource(_define(kernel), dict(kernel.signature))
    options = {
        "num_warps": kernel.warps,
        "num_stages": kernel.pipeline_stages,
        "enable_fp_fusion": True,
        # Either assembler may be chosen, so the PTX must be old enough for both.
        "ptx_version": min(ptx_get_version(ptxas.version) for ptxas in _assemblers()),
        # Triton assembles a cubin too, but we discard it, so it need not be optimized.
        "ptx_options": "--opt-level=0",
    }
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def _assemblers() -> tuple[Any, Any]:
    """Triton's two copies of ptxas, the older first."""
    from triton import knobs

    return knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell


def assembler(target: GpuTarget) -> str:
    """The path of the ptxas to use.

    From sm_90 on, the newer one is better: version 12.8 makes `wgmma` instructions read their
    descriptors from registers that nothing has written. But a driver cannot load the output of a
    later major version of CUDA than its own.
    """
    older, newer = _assemblers()
    driver_loads_newer = int(newer.version.partition(".")[0]) <= target.driver
    return str((newer if target.capability >= 90 and driver_loads_newer else older).path)


def assemble(ptx: str, ptxas: str) -> tuple[bytes, int]:
    """The cubin, and the bytes that each thread spills."""
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        # Triton 3.9 sets this level of register allocation too, to avoid a fault in ptxas 13.
        flags = ["--verbose", "--regAllocOptLevel=2", f"--gpu-name={architecture}"]
        run = subprocess.run([ptxas, *flags, source, "-o", cubin], capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"ptxas failed: {run.stderr}")
        stack = max(map(int, re.findall(r"(\d+) bytes stack frame", run.stdout + run.stderr)))
        return cubin.read_bytes(), stack


@functools.cache
def _version_of(ptxas: str) -> str:
    return subprocess.check_output([ptxas, "--version"], text=True)


@functools.lru_cache(maxsize=256)
def build(kernel: Kernel, target: GpuTarget) -> Binary:
    ptxas = assembler(target)

    def cache_entry() -> bytes:
        """A line of JSON with the kernel's needs, and then its cubin."""
        compiled = translate(kernel, target.capability)
        cubin, spilled = assemble(compiled.asm["ptx"], ptxas)
        metadata = compiled.metadata
        scratch = metadata.global_scratch_size + metadata.profile_scratch_size
        needs = [metadata.shared, spilled, metadata.tmem_size or 0, scratch]
        return json.dumps(needs).encode() + b"\n" + cubin

    description = f"triton {version('triton')} {_version_of(ptxas)} sm_{target.capability} {kernel}"
    needs, _, cubin = cached(description, cache_entry).partition(b"\n")
    return Binary(cubin, *json.loads(needs))
