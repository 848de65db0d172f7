"""Reads the code blocks of the README and the docs.

A Python or shell block is run by the everyday tests, unless the line above it is one of
`<!-- test: slow -->`, `<!-- test: install -->` and `<!-- test: skip, the reason -->`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- test: (?P<mark>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S
)


@dataclass
class Block:
    page: Path
    line: int
    language: str
    code: str
    mark: str

    @property
    def is_runnable(self):
        return self.language in ("python", "sh") and not self.mark.startswith("skip")

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            page,
            line=text.count("\n", 0, match.start("code")) + 1,
            language=match["language"],
            code=match["code"],
            mark=match["mark"] or "",
        )
        for match in _BLOCK.finditer(text)
    ]


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))
