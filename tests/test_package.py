"""What can be checked of the package without installing it. tests/install has the rest."""

import importlib
import inspect
import pkgutil
import re
import tomllib

import pytest
from packaging.requirements import Requirement

import envoi
from envoi import _extras
from support.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions_allowed(extra):
    requirements = map(Requirement, PROJECT["optional-dependencies"][extra])
    return {requirement.name: requirement.specifier for requirement in requirements}


def test_cmake_and_pip_agree_on_versions():
    cmake = (ROOT / "CMakeLists.txt").read_text()
    assert f"project(envoi VERSION {PROJECT['version']} " in cmake
    for name in ("executorch", "mlx"):
        (linked,) = re.findall(rf"set\(ENVOI_{name.upper()}_VERSION (.*)\)", cmake)
        assert versions_allowed(name)[name] == f"=={linked}"


@pytest.mark.parametrize("extra", _extras.EXTRAS)
def test_an_extra_installs_what_its_check_asks_for(extra):
    allowed = versions_allowed(extra)
    for package, releases in _extras.EXTRAS[extra].items():
        assert package in allowed
        assert all(release in allowed[package] for release in releases)


def public_modules(package=envoi):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        # The commands' modules are not for importing, and the libraries are not modules.
        if not found.name.startswith(("_", "cli", "libenvoi")):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def lacks_docstring(value):
    is_code = inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)
    return is_code and not value.__doc__


@pytest.mark.executorch
def test_public_names_have_docstrings():
    lacking = []
    for module in public_modules():
        assert module.__doc__
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else {}
            named = {name: value} | {f"{name}.{k}": v for k, v in members.items() if k[0] != "_"}
            lacking += [f"{module.__name__}.{k}" for k, v in named.items() if lacks_docstring(v)]
    assert lacking == []
