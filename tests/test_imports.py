"""No module of the package imports itself by way of others, not even lazily or for its types."""

import ast
import graphlib

from support.manual import ROOT

SOURCES = ROOT / "python"


def module_name(path):
    return ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__")


def imported_by(path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_there_are_no_import_cycles():
    paths = {module_name(path): path for path in (SOURCES / "envoi").rglob("*.py")}
    # The compiled core imports nothing. Its stubs name the classes that are registered with it.
    modules = {*paths, "envoi._core"}
    imports = {name: set(imported_by(path, modules)) & modules for name, path in paths.items()}
    assert "envoi._model" in imports["envoi"]
    graphlib.TopologicalSorter(imports).prepare()
