"""From LLVM IR to a function in memory, by way of the disk cache."""

import contextlib
import functools
import gc
import hashlib
from collections.abc import Iterator
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm

from ...cache import cached
from ...forks import uninterrupted
from . import versions
from .simd import Raw
from .target import Target

_loaded: dict[tuple["Compilable", Target], int] = {}


class Compilable(Protocol):
    """A function to compile. Its repr is its key in the cache, so it must determine the code."""

    @property
    def auto_vectorise(self) -> bool:
        """Whether LLVM is to vectorise and unroll its loops."""

    def source(self, target: Target) -> tuple[str, str]:
        """LLVM IR, and the name of its entry point."""


def address(function: Compilable, target: Target) -> int:
    """The address of the compiled function, which stays loaded until the process ends."""
    # `rounds` affects which kernels a planner picks, but not the code of any.
    target = target._replace(rounds=False)
    key = function, target
    if found := _loaded.get(key):
        return found
    with uninterrupted():
        if key not in _loaded:  # Another thread may have come first.
            description = f"llvmlite {llvmlite.__version__} LLVM {llvm.llvm_version_info} {key}"
            with versions.blamed_for_errors():
                code = cached(description, lambda: object_code(function, target))
                _loaded[key] = load(code, function, target)
    return _loaded[key]


def assembly(function: Compilable, target: Target) -> str:
    """The function's machine code, as text."""
    with uninterrupted():
        return str(_machine(target).emit_assembly(optimised(function, target)))


def object_code(function: Compilable, target: Target) -> bytes:
    """The function as an object file."""
    with _collector_paused():
        return bytes(_machine(target).emit_object(optimised(function, target)))


def load(code: bytes, function: Compilable, target: Target) -> int:
    """Put the function's object file in memory, and return the address of its entry point."""
    loader = _loader(target)
    loader.add_object_file(llvm.ObjectFileRef.from_data(code))
    loader.finalize_object()
    return int(loader.get_function_address(_symbol(function)))


def optimised(function: Compilable, target: Target) -> Raw:
    """The function's LLVM module, ready for code generation."""
    source, entry = function.source(target)
    module, machine = llvm.parse_assembly(source, versions.create_context()), _machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # With only the entry point visible, LLVM may inline every other function and drop it.
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == entry:
            symbol.name = _symbol(function)
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = function.auto_vectorise
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    versions.dispose(manager)
    return module


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Building IR makes enough objects to set off full collections, which are slow in a process
    that has imported large libraries."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _symbol(function: Compilable) -> str:
    """A unique name, since all functions share one loader."""
    return f"{type(function).__name__}_{hashlib.sha256(repr(function).encode()).hexdigest()[:32]}"


def _machine(target: Target) -> Raw:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The small code model makes the quickest code. On Windows the loader takes only ELF objects,
    # and aborts on position-independent ones.
    triple, relocation, model = target.triple, "pic", "small"
    if "windows" in triple:
        triple, relocation, model = f"{triple}-elf", "static", "large"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=relocation, codemodel=model, jit=True
    )


@functools.cache
def _loader(target: Target) -> Raw:
    """One loader serves all functions, since it takes far more memory than a kernel does."""
    # llvmlite's memory manager keeps code and constants within reach of each other.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target), use_lmm=True)
