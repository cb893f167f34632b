"""A program as text that a person can read."""

from collections.abc import Sequence

from ...formulas.listing import assignments
from ...formulas.tracing import Expression
from . import tables
from .calls import KernelCall, Sharing
from .matrix import Matrix, Size

SECTIONS = (
    "prepare, once for each batch",
    "tile, for each tile of m rows",
    "settle, after a partition's last tile",
    "finish, once for each batch",
)
REGIONS = {
    tables.SHARED: "shared",
    tables.PRIVATE: "private",
    tables.SUMS: "sums",
    tables.FIRST_SUMS: "every partition's sums",
}
ADDENDS = {tables.ALWAYS: "adds", tables.AFTER_FIRST_TILE: "adds after the first tile"}


def describe(
    sharing: Sharing, sections: Sequence[Sequence[KernelCall]], arguments: Sequence[str]
) -> str:
    """The text of `Program.listing`. `arguments` are the names of the program's arrays."""
    regions = REGIONS | dict(enumerate(arguments, tables.FIRST_ARGUMENT))
    way = "split each step" if sharing.splits_steps else "take rows of their own"
    way += f", in {sharing.groups} groups" if sharing.groups > 1 else ""
    partitions = f"{sharing.partitions} partitions on {sharing.threads} threads {way}"
    workers = partitions if sharing.partitions > 1 else "one thread"
    lines = [
        f"arguments: {', '.join(arguments)}",
        f"tiles of m <= {sharing.tile_rows} rows; {workers}",
        "an operand is a region + an offset, and (row, column) strides, all in bytes",
    ]
    number = 0
    for title, calls in zip(SECTIONS, sections, strict=True):
        if calls:
            lines += ["", f"{title}:"]
        for call in calls:
            lines.append(f"{number:4}  {_heading(call)}")
            roles = dict(enumerate(call.kernel.roles()))
            for i, operand in enumerate(call.operands):
                role = roles.get(i, f"operand {i}")
                if role != "addend" or call.add != tables.NEVER:
                    lines.append(f"        {role}: {_operand(operand, regions)}")
            if formula := call.kernel.formula():
                steps = assignments(formula.expression, formula.inputs, formula.outputs)
                lines += [f"        {line}" for line in steps]
            number += 1
    return "\n".join(lines)


def _heading(call: KernelCall) -> str:
    settings = [
        name if value is True else f"{name}={getattr(value, 'name', value)}"
        for name, value in vars(call.kernel).items()
        if value and not isinstance(value, tuple | Expression)
    ]
    facts = [f"{_size(call.rows)} x {_size(call.columns)}"]
    if call.depth != Size():
        facts.append(f"depth {_size(call.depth)}")
    if call.add in ADDENDS:
        facts.append(ADDENDS[call.add])
    if call.split:
        facts.append("split among the partitions")
    if call.once:
        facts.append("once in a run of steps")
    return f"{type(call.kernel).__name__}({', '.join(settings)}): {', '.join(facts)}"


def _size(size: Size) -> str:
    if not size.per_row:
        return str(size.fixed)
    growing = "m" if size.per_row == 1 else f"{size.per_row}m"
    return f"{size.fixed} + {growing}" if size.fixed else growing


def _operand(matrix: Matrix, regions: dict[int, str]) -> str:
    if matrix.region == tables.ABSOLUTE:
        place = "constants"
    else:
        place = regions[matrix.region] + (f" + {matrix.offset}" if matrix.offset else "")
    return f"{place} ({matrix.row_stride}, {matrix.column_stride})"
