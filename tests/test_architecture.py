"""Rules of the design that the import contracts cannot state."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import telemetry_callbacks
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.patches import Patches

PACKAGE = Path(telemetry_callbacks.__file__).parent


@pytest.mark.parametrize("adapter", ["lightning", "keras", "transformers"])
def test_an_adapter_imports_at_most_six_internal_modules(adapter):
    modules = {
        node.module or alias.name
        for path in (PACKAGE / adapter).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.level == 2
        for alias in node.names
    }
    assert "_training" in modules and len(modules) <= 6, modules


@pytest.fixture(scope="module")
def definitions():
    """The file, name and docstring of every class in the package, and of every module, with no name."""
    return [
        (path.relative_to(PACKAGE).as_posix(), getattr(node, "name", ""), ast.get_docstring(node))
        for path in sorted(PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Module | ast.ClassDef)
    ]


def test_every_module_and_public_class_has_a_docstring(definitions):
    assert [(path, name) for path, name, text in definitions if not text and not name.startswith("_")] == []


def type_aliases():
    """The file and name of each name in a class's style that a module assigns, other than a `TypeVar`."""
    pattern = re.compile(r"^_?([A-Z][a-z]\w*) = (?!TypeVar)", re.MULTILINE)
    for path in sorted(PACKAGE.rglob("*.py")):
        for name in pattern.findall(path.read_text(encoding="utf-8")):
            yield path.relative_to(PACKAGE).as_posix(), name


def test_no_type_alias_takes_the_name_of_a_class(definitions):
    classes = {name.lstrip("_") for _, name, _ in definitions}
    assert [(path, name) for path, name in type_aliases() if name in classes] == []


def test_no_class_name_has_two_meanings(definitions):
    places = defaultdict(list)
    for path, name, _ in definitions:
        if name not in ("", "TelemetryCallback", "_Callback"):
            places[name.lstrip("_")].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


class Loader:
    def load(self):
        return 1

    def __next__(self):
        return 1


def plus_one(original):
    return lambda *args: original(*args) + 1


def test_every_kind_of_patch_is_undone_and_a_missing_method_leaves_a_note():
    notes, loader, methods = [], Loader(), dict(vars(Loader))
    with Patches(Guard(notes.append)) as patches:
        assert patches.wrap(Loader, "load", plus_one, "class")
        assert patches.wrap(loader, "load", plus_one, "instance")
        assert patches.wrap(loader, "__next__", plus_one, "special")
        assert not patches.wrap(loader, "renamed", plus_one, "no method")
        assert not patches.wrap(None, "load", plus_one, "no owner")
        assert (Loader().load(), loader.load(), next(loader), next(Loader())) == (2, 3, 2, 1)
    assert (type(loader), vars(loader), dict(vars(Loader))) == (Loader, {}, methods)
    assert notes == ["no method", "no owner"]
