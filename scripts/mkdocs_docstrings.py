"""Turn NumPy-style docstrings into Markdown for the reference, with each entry as it was written.

Griffe's own parser gives all the names of a shared entry the first one's type and default, and
takes the first of a set of choices for the default.
"""

import re
import textwrap

import griffe

HEADING = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)
ENTRY = re.compile(r"^(\S.*)\n?((?: .*\n?)*)", re.MULTILINE)


def as_list_item(entry):
    names, _, kind = entry[1].partition(" : ")
    title = f"`{names}` ({kind})" if kind else f"`{names}`"
    description = " ".join(textwrap.dedent(entry[2]).split())
    return f"- {title}: {description}\n" if description else f"- {title}\n"


def as_markdown(heading, body):
    if heading == "Examples":
        body = f"```pycon\n{body.strip()}\n```\n"
    elif heading != "Notes":
        body = ENTRY.sub(as_list_item, body)
    return f"**{heading}**\n\n{body}"


class MarkdownDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            summary, *parts = HEADING.split(obj.docstring.value)
            obj.docstring.value = summary + "".join(map(as_markdown, parts[::2], parts[1::2]))
