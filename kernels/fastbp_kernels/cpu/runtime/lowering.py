"""From Python functions to LLVM IR, through Numba's front end, type inference and lowering.

`numba.cfunc` would also optimise each function and make machine code of it, once more for every
caller. That takes four times as long, and is not needed: `codegen.compiler` compiles the IR itself.

The functions may use numbers, records, tuples, `range`, and whatever `native` and `define` have
declared. They cannot raise, nor use what Numba itself writes in Python, such as `int` and `min`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba import types
from numba.core import callconv, compiler, funcdesc, lowering, typed_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from ..codegen.simd import I64, Raw

F = TypeVar("F", bound=Callable[..., Any])

ENTRY = "entry"

# In NumPy's error model, a division does not check for zero.
_context = cpu_target.target_context.subtarget(
    error_model=callconv.create_error_model("numpy", cpu_target.target_context)
)


class _Library(NamedTuple):
    """Stands in for Numba's code library, so that all functions are lowered into one module."""

    module: Raw

    def create_ir_module(self, name: str) -> Raw:
        return self.module


def llvm_ir(function: Callable[[int], float]) -> str:
    """A module with the function and all that it calls. `ENTRY` calls it as C would."""
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(ir.DoubleType(), [I64]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    with (
        global_compiler_lock,
        ConfigStack().enter(compiler.Flags()),
        _context.push_code_library(_Library(module)),
    ):
        _context.refresh()
        builder.ret(_emit_call(function, builder, (types.int64,), entry.args))
    return str(module)


def native(function: F) -> F:
    """Let compiled code call the function."""

    def signature(*argument_types: Raw) -> Raw:
        _, descriptor = _typed(function, argument_types)
        return descriptor.restype(*argument_types)

    define(function, signature, functools.partial(_emit_call, function))
    return function


def define(name: object, signature: Callable[..., Raw], emit: Callable[..., Raw]) -> None:
    """Say what a call of `name` means in compiled code.

    `signature(*argument_types)` gives its Numba signature, and
    `emit(builder, argument_types, values)` emits its instructions.
    """

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, argument_types: Sequence[Raw], keywords: object) -> Raw:
            # Numba gives each constant its own type, for which it would compile the callee again.
            return signature(*map(types.unliteral, argument_types))

    def lower(context: Raw, builder: Raw, call: Raw, values: Sequence[Raw]) -> Raw:
        return emit(builder, call.args, values)

    infer_global(name, types.Function(Template))
    lower_builtin(name, types.VarArg(types.Any))(lower)


@functools.cache
def _typed(function: Callable[..., Any], argument_types: tuple[Raw, ...]) -> tuple[Raw, Raw]:
    """The function in Numba's own IR, and a descriptor with the types of its variables."""
    code = compiler.run_frontend(function)
    variables, result, calls, _ = typed_passes.type_inference_stage(
        _context.typing_context, _context, code, argument_types, None
    )
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        code, variables, result, calls, _context.mangler, inline=False, noalias=False, abi_tags=()
    )
    return code, descriptor


def _emit_call(
    function: Callable[..., Any],
    builder: Raw,
    argument_types: tuple[Raw, ...],
    values: Sequence[Raw],
) -> Raw:
    """Call the function, and add it to the module if this is its first call."""
    code, descriptor = _typed(function, argument_types)
    module = builder.module
    if descriptor.mangled_name not in module.globals:
        lowerer = lowering.Lower(_context, _Library(module), descriptor, code)
        lowerer.lower_normal_function(descriptor)
    callee = module.globals[descriptor.mangled_name]
    _status, result = _context.call_conv.call_function(
        builder, callee, descriptor.restype, argument_types, values
    )
    return result
