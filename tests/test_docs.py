"""The manual's examples run, and its links lead somewhere. See support/manual.py for the marks."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from support.manual import PAGES, ROOT, blocks_of, prose_of


def runs():
    """A page's everyday blocks, and if it has slow ones, all of its blocks."""
    for page in PAGES:
        blocks = [b for b in blocks_of(page) if b.is_runnable and b.mark != "install"]
        quick = [block for block in blocks if not block.mark]
        if quick:
            yield pytest.param(quick, id=page.stem)
        if quick != blocks:
            yield pytest.param(blocks, id=f"{page.stem}-whole", marks=pytest.mark.slow)


@pytest.mark.executorch
@pytest.mark.parametrize("blocks", list(runs()))
def test_examples_run(blocks, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = types.ModuleType("manual_example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for block in blocks:
        if block.language == "python":
            # With these blank lines, a traceback gives the line of the page.
            exec(compile("\n" * (block.line - 1) + block.code, block.page, "exec"), vars(script))
        else:
            status = subprocess.run(["bash", "-euo", "pipefail", "-c", block.code]).returncode
            assert status == 0, f"{block} failed"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_example_is_left_out_by_accident(page):
    prose = prose_of(page)
    assert "```" not in prose, "a block is indented or not closed"
    assert "<!-- test" not in prose, "a mark is not just above its block"
    for block in blocks_of(page):
        assert block.language in ("python", "sh", "cpp", "cmake", "json", "text"), block
        assert re.fullmatch(r"|slow|install|skip, .+", block.mark), block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_cpp_and_cmake_come_from_the_example_projects(page):
    def lines_of(text):
        return {line.strip() for line in text.splitlines()} - {""}

    built = set().union(*(lines_of(path.read_text()) for path in ROOT.glob("examples/*cpp/*.*")))
    for block in blocks_of(page):
        if block.language in ("cpp", "cmake") and not block.mark:
            assert lines_of(block.code) <= built, block


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
