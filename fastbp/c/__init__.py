"""Export to C."""

import json
from collections.abc import Iterator
from pathlib import Path

from .. import Ensemble, Network
from .._adapting import Columns, PathLike, columns_of, members_of, write_atomically
from ._names import refuse_unusable
from ._operations import TYPES, COperations

__all__ = ["export"]

_HEADER = """\
/* A trained network, exported by fastbp. Its functions keep no state and allocate nothing.
   If x is not finite, or is out of a lookup's range, they give NaN. out may be x itself. */
#ifndef FASTBP_{name}_H
#define FASTBP_{name}_H
{columns}
#ifdef __cplusplus
extern "C" {{
#endif

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""

_DECLARATION = """\
/* x has {n_in} numbers, and out gets {result}.
   Its arrays take about {stack} bytes of stack. A compiler can add as much again, or more
   if it does not optimise: GCC's -fstack-usage gives the whole. */
{signature};
"""


def export(
    network: Network | Ensemble, path: PathLike, *, name: str = "model", jacobian: bool = False
) -> None:
    """Write a C99 file with the weights inside, and its header. They need only `math.h`.

    `void model(const float *x, float *out)` gives what `predict` does for one row. A network in
    float64 has `double`.

    Parameters
    ----------
    network : Network or Ensemble
    path : str or path-like
        It ends in ".c". The header goes beside it, and ends in ".h". Each is written atomically.
    name : str, default "model"
        The function's name, an identifier that starts with a letter. The keywords of C and C++ and
        the names of C99's `math.h` are refused. Avoid the rest of the standard library's.
    jacobian : bool, default False
        Whether to add `model_jacobian`, which gives an (n_out, n_in) matrix row by row.

    Notes
    -----
    The functions allocate nothing and keep no state, so threads may call them at once, and `out`
    may be x itself. The header says how much stack their arrays take, and lists the columns' names
    if the network knows them. In float32, x is `double` only if an `Embedding` has over 2²⁴
    categories.

    A compiler can vectorise every activation but those that use sin, cos, log or sqrt, which call
    `math.h` for each unit. A Jacobian takes one pass for each output, or for each input if those
    are fewer.

    Examples
    --------
    >>> fastbp.c.export(fastbp.Network([3, 16, 2]), "drag.c", name="drag", jacobian=True)
    """
    if not isinstance(network, Network | Ensemble):
        raise TypeError(f"network must be a Network or an Ensemble, got a {type(network).__name__}")
    if (path := Path(path)).suffix != ".c":
        raise ValueError(f'path must end in ".c", got {str(path)!r}')
    refuse_unusable(name)
    networks = network._exported() if isinstance(network, Ensemble) else [network]
    code = COperations(members_of(networks), name)
    n_in, n_out = code.plan.n_in, code.plan.n_out
    parameters = f"const {TYPES[code.plan.row_dtype.name]} *x, {code.real} *out"
    results = {name: str(n_out)}
    if jacobian:
        results[f"{name}_jacobian"] = (
            f"{n_out} rows of {n_in}: d out[k] / d x[i] is at {n_in} k + i"
        )

    declarations, functions = [], []
    for function, result in results.items():
        signature, (body, stack) = f"void {function}({parameters})", code.body(function != name)
        declarations.append(
            _DECLARATION.format(n_in=n_in, result=result, stack=stack, signature=signature)
        )
        functions.append(f"{signature}\n{{\n{body}\n}}\n")
    columns = "".join(_column_comments(columns_of(networks[0])))
    header = _HEADER.format(name=name, columns=columns, declarations="\n".join(declarations))
    # The source repeats the header, since not every file's name can stand in an #include.
    source = "\n".join([header, "#include <math.h>\n", *code.definitions, *functions])
    write_atomically(path, source.encode("ascii"))
    write_atomically(path.with_suffix(".h"), header.encode("ascii"))


def _column_comments(columns: Columns) -> Iterator[str]:
    """The names are JSON with no slash, which can neither end a comment nor start one."""
    for array, names in (("x", columns.X), ("y", columns.y)):
        if names:
            text = json.dumps(list(map(str, names))).replace("/", r"\u002f")
            yield f"\n/* The columns of {array}: {text} */\n"
