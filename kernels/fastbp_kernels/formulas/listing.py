"""A traced formula as text that a person can read."""

from collections.abc import Iterator, Sequence

from .tracing import Expression, use_counts

OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
    "equal": "==", "not_equal": "!=",
    "word_add": "+", "word_multiply": "*", "word_xor": "^", "word_shift": ">>",
}  # fmt: skip
LONGEST_TERM = 40
"""A longer part of a formula gets a name and a line of its own."""


def assignments(
    expression: Expression, inputs: Sequence[str], outputs: Sequence[str]
) -> Iterator[str]:
    """An assignment for each output, after one for each value that is long or is used twice."""
    uses = use_counts(expression)
    terms = dict(enumerate(inputs))
    needs_brackets: set[int] = set()
    for index, instruction in enumerate(expression.instructions):
        if index in terms or not uses[index]:
            continue
        operands = [terms[i] for i in instruction.operands]
        bracketed = [
            f"({terms[i]})" if i in needs_brackets else terms[i] for i in instruction.operands
        ]
        if not operands:
            terms[index] = f"{instruction.value:.10g}"
            continue
        if instruction.op in OPERATORS:
            term = f" {OPERATORS[instruction.op]} ".join(bracketed)
        elif instruction.op == "negative":
            term = f"-{bracketed[0]}"
        else:
            term = f"{instruction.op}({', '.join(operands)})"
        if uses[index] > 1 or (len(term) > LONGEST_TERM and index not in expression.outputs):
            yield f"t{index} = {term}"
            term = f"t{index}"
        elif instruction.op in OPERATORS:
            needs_brackets.add(index)
        terms[index] = term
    for name, index in zip(outputs, expression.outputs, strict=True):
        yield f"{name} = {terms[index]}"
