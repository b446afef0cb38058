"""Taking the manual's pages apart."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    source: str
    output: str | None = None
    """The `text` block that directly follows a `python` one."""

    def __str__(self):
        return f"{self.page}:{self.line}"


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def prose_of(page):
    return _FENCED.sub("", text_of(page))


def blocks_of(page):
    text, blocks, end = text_of(page), [], 0
    for match in _FENCED.finditer(text):
        indent, _, language, body = match.groups()
        source = re.sub(f"(?m)^{indent}", "", body)
        follows_code = blocks and blocks[-1].language == "python" and text[end : match.start()].isspace()
        if language == "text" and follows_code and blocks[-1].output is None:
            blocks[-1] = blocks[-1]._replace(output=source)
        else:
            blocks.append(Block(page, text.count("\n", 0, match.start()) + 1, language, source))
        end = match.end()
    return blocks


def programs_in(blocks):
    """The Python blocks that show no output, each joined to those before it unless it imports scanengine."""
    programs = []
    for block in blocks:
        if block.language != "python" or block.output is not None:
            continue
        if programs and programs[-1].page == block.page and "import scanengine as se" not in block.source:
            programs[-1] = programs[-1]._replace(source=programs[-1].source + block.source)
        else:
            programs.append(block)
    return programs


def anchors_of(page):
    """Those that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
