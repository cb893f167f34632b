"""Put the README, the changelog, the licence and the examples into the manual's site.

The pages link to those as files of the repository, so their links are rewritten for the site.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
COPIED = {"index.md": "README.md", "changelog.md": "CHANGELOG.md", "licence.md": "LICENSE"}
PAGE_OF = {
    **{source: page for page, source in COPIED.items()},
    **{f"examples/{path.name}": f"examples/{path.stem}.md" for path in EXAMPLES},
    "examples": "examples/index.md",
}


def on_files(files, config):
    pages = {page: (ROOT / source).read_text("utf-8") for page, source in COPIED.items()}
    pages["examples/index.md"] = "# Examples\n\nThese programs are in `examples/`.\n\n"
    for path in EXAMPLES:
        code = path.read_text("utf-8")
        summary = ast.get_docstring(ast.parse(code)).splitlines()[0]
        pages["examples/index.md"] += f"- [`{path.name}`]({path.stem}.md): {summary}\n"
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{code}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    folder = posixpath.dirname(COPIED.get(name, f"docs/{name}"))

    def relink(match):
        target = posixpath.normpath(posixpath.join(folder, match[1]))
        target = PAGE_OF.get(target, target.removeprefix("docs/"))
        return "](" + posixpath.relpath(target, posixpath.dirname(name) or ".")

    if name.startswith("examples/"):
        return markdown
    return re.sub(r"\]\((?!http)([^)#]+)", relink, markdown)
