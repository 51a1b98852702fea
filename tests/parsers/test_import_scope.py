"""Each `python:` model imports from its own directory."""

import sys
from types import ModuleType

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.function import find_callable_source_files, import_callable
from pytest_mailwoman.parsers.models import open_model

LAYOUTS = {
    "adapter": {"adapter.py": "def parse(text): return {TAG: text}"},
    "csv": {"csv.py": "def parse(text): return {TAG: text}"},
    "top": {"top.py": "from helper import parse", "helper.py": "def parse(text): return {TAG: text}"},
    "late": {"late.py": "def parse(text):\n    import tags\n    return {tags.tag: text}", "tags.py": "tag = TAG"},
    "pkg.api": {
        "pkg/__init__.py": "",
        "pkg/api.py": "def parse(text):\n    from . import tags\n    return {tags.tag: text}",
        "pkg/tags.py": "tag = TAG",
    },
    "bare.api": {"bare/api.py": "def parse(text): return {TAG: text}"},
}


def write_modules(directory, module, tag):
    for name, code in LAYOUTS[module].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(code.replace("TAG", repr(tag)))
    return directory


def predict_tag(model):
    return model.parser.parse(["Stowe"])[0].spans[0].tag


@pytest.mark.parametrize("module", LAYOUTS)
def test_directories_with_same_module_names_are_isolated(tmp_path, module):
    tags, original_module = ["street", "locality"], sys.modules.get(module)
    directories = [write_modules(tmp_path / tag, module, tag) for tag in tags]
    models = [open_model(f"python:{module}:parse", relative_to=directory) for directory in directories]
    assert [predict_tag(model) for model in models * 2] == tags * 2
    assert sys.modules.get(module) is original_module
    for directory in directories:
        assert find_callable_source_files(f"python:{module}:parse", directory) == sorted(
            directory.resolve().rglob("*.py")
        )


def test_import_callable_ignores_loaded_module_of_same_name(tmp_path, monkeypatch):
    loaded_module = ModuleType("adapter")
    loaded_module.parse = lambda text: {"street": text}
    monkeypatch.setitem(sys.modules, "adapter", loaded_module)
    function = import_callable("adapter:parse", write_modules(tmp_path, "adapter", "locality"))
    assert function("Stowe") == {"locality": "Stowe"}
    assert sys.modules["adapter"] is loaded_module


def test_missing_module_is_not_imported_from_another_scope(tmp_path):
    open_model("python:adapter:parse", relative_to=write_modules(tmp_path / "old", "adapter", "street"))
    with pytest.raises(InputError, match="cannot be imported"):
        open_model("python:adapter:parse", relative_to=tmp_path)


def test_edited_module_is_reloaded(tmp_path):
    for tag in ("street", "locality"):
        assert predict_tag(open_model("python:top:parse", relative_to=write_modules(tmp_path, "top", tag))) == tag
