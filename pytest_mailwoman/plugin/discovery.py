"""Find the project's tests that use the plugin's fixtures, by reading their source. Nothing is imported."""

import ast
import glob
from collections.abc import Iterator
from pathlib import Path

import pytest
from _pytest.pathlib import fnmatch_ex  # how pytest matches `python_files` and `norecursedirs`

from pytest_mailwoman.base.imports import is_project_file

_FIXTURE_NAMES = {"mw_candidate", "mw_baseline", "mw_run"}
_FUNCTIONS_THAT_TAKE_FIXTURE_NAMES = {"usefixtures", "getfixturevalue"}

type _Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def find_fixture_tests(config: pytest.Config) -> dict[Path, set[str]]:
    """Return each test file that uses a fixture of the plugin, with the fixtures and tests through which it does."""
    is_test_file = {path: _matches_ini_patterns(config, "python_files", path) for path in _iter_source_files(config)}
    index = _FixtureIndex()
    while True:  # each pass follows one more level of fixtures that request fixtures
        name_count = index.count_names()
        names_by_path = {path: index.scan_file(path, is_test=is_test) for path, is_test in is_test_file.items()}
        if index.count_names() == name_count:
            return {path: names for path, names in sorted(names_by_path.items()) if names and is_test_file[path]}


def is_ignored(config: pytest.Config, path: Path) -> bool:
    """Return whether `--ignore`, `collect_ignore` or a hook excludes the file `path` or one of its directories."""
    directories = (directory for directory in path.parents if config.rootpath in directory.parents)
    return any(config.hook.pytest_ignore_collect(collection_path=item, config=config) for item in (path, *directories))


class _FixtureIndex:
    """The definitions found so far that depend on a fixture of the plugin."""

    def __init__(self) -> None:
        self._fixtures: set[tuple[Path | None, str]] = {(None, name) for name in _FIXTURE_NAMES}
        """Each with the directory in which it is visible, or None for all."""
        self._autouse_directories: set[Path] = set()
        self._importable_names: set[str] = set()
        """The tests, base classes and fixtures of test files that another file may import."""

    def count_names(self) -> int:
        return len(self._fixtures) + len(self._autouse_directories) + len(self._importable_names)

    def scan_file(self, path: Path, *, is_test: bool) -> set[str]:
        """Add the definitions in `path`. Return the names that mark its dependent tests, or none if it has none."""
        fixtures = {name for directory, name in self._fixtures if directory is None or directory in path.parents}
        if is_test and any(directory in path.parents for directory in self._autouse_directories):
            return fixtures
        try:
            source = path.read_bytes()
            if not any(name.encode() in source for name in fixtures | self._importable_names):
                return set()
            tree = ast.parse(source)
        except OSError:
            return set()
        except SyntaxError, ValueError:  # collecting the file reports the error
            return fixtures
        if not self._has_dependency(tree, fixtures):
            return set()
        definitions = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            and self._has_dependency(node, fixtures)
        ]
        for node in definitions:
            if node in tree.body and (is_test or isinstance(node, ast.ClassDef) or node.name.startswith("test")):
                self._importable_names.add(node.name)
            if not is_test:
                self._add_fixture(node, path.parent if path.name == "conftest.py" else None)
        return fixtures | {node.name for node in definitions}

    def _has_dependency(self, tree: ast.AST, fixtures: set[str]) -> bool:
        """Return whether `tree` requests one of `fixtures`, or imports or inherits a definition that does."""
        nodes = list(ast.walk(tree))
        requested = {node.arg for node in nodes if isinstance(node, ast.arg)}
        if any(isinstance(node, ast.Attribute) and node.attr in _FUNCTIONS_THAT_TAKE_FIXTURE_NAMES for node in nodes):
            requested |= {node.value for node in nodes if isinstance(node, ast.Constant) if isinstance(node.value, str)}
        bases = (base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases)
        imported = {ast.unparse(base).rpartition(".")[2] for base in bases}
        imported |= {node.name for node in nodes if isinstance(node, ast.alias)}
        return bool(requested & fixtures or imported & self._importable_names)

    def _add_fixture(self, node: _Definition, directory: Path | None) -> None:
        """Add `node` if it is a fixture, under the name that its decorator gives it."""
        for decorator in node.decorator_list:
            if "fixture" in ast.unparse(decorator):
                keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
                options = {item.arg: item.value.value for item in keywords if isinstance(item.value, ast.Constant)}
                self._fixtures.add((directory, str(options.get("name") or node.name)))
                if directory and options.get("autouse"):
                    self._autouse_directories.add(directory)


def _iter_source_files(config: pytest.Config) -> Iterator[Path]:
    """Yield the project's plugins, and the Python files in `testpaths` and wherever plain `pytest` would search."""
    plugin_files = (getattr(plugin, "__file__", None) for plugin in config.pluginmanager.get_plugins())
    yield from (Path(file) for file in plugin_files if file and is_project_file(file))
    root, cwd = config.rootpath, config.invocation_params.dir
    matches = (glob.glob(pattern, root_dir=root, recursive=True) for pattern in config.getini("testpaths"))  # noqa: PTH207
    search_paths = {root / match for pattern_matches in matches for match in pattern_matches}
    for search_path in search_paths if search_paths and cwd == root else {cwd, *search_paths}:
        candidates = [search_path, *(directory / "conftest.py" for directory in search_path.parents)]
        yield from (path for path in candidates if path.is_relative_to(root) and path.is_file())
        for directory, subdirectories, filenames in search_path.walk():
            subdirectories[:] = [name for name in subdirectories if _should_search(config, directory / name)]
            yield from (directory / name for name in filenames if name.endswith(".py"))


def _should_search(config: pytest.Config, directory: Path) -> bool:
    is_environment = any((directory / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
    return not is_environment and not _matches_ini_patterns(config, "norecursedirs", directory)


def _matches_ini_patterns(config: pytest.Config, key: str, path: Path) -> bool:
    return any(fnmatch_ex(pattern, path) for pattern in config.getini(key))
