"""Import the project's own modules afresh, and find their source files. Installed libraries are left alone."""

import ast
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_mailwoman.base.errors import is_user_code

_PROTECTED_MODULE_NAMES = {"__main__", "__mp_main__", __name__.partition(".")[0]}
_STDLIB_DIRECTORY = Path(ast.__file__).parent
_LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_import_lock = threading.RLock()


@cache
def is_project_file(filename: str) -> bool:
    """Return whether `filename` is outside this package, the standard library and the installed libraries."""
    path = Path(filename)
    is_library = path.is_relative_to(_STDLIB_DIRECTORY) or _LIBRARY_DIRECTORY_NAMES & set(path.parts)
    return path.is_absolute() and not is_library and is_user_code(filename)


class _UncachedLoader(SourceFileLoader):
    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError  # the documented way for a loader to neither read nor write bytecode


class _UncachedPathFinder:
    @staticmethod
    def find_spec(fullname: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader) and is_project_file(spec.loader.path):
            spec.loader = _UncachedLoader(fullname, spec.loader.path)
            return spec
        return None


@contextmanager
def ignore_project_bytecode() -> Iterator[None]:
    """Compile project modules from source. A `.pyc` file survives an edit of the same size in the same second."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _UncachedPathFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(_UncachedPathFinder)


class ImportScope:
    """A private set of project modules, which are in `sys.modules` only while the scope is active.

    A new scope is empty, so it runs the code and loads the data that are on disk now, whatever was imported before.
    Two scopes may hold different modules of the same name.
    """

    def __init__(self, directory: Path | None = None, entry_module: str = ""):
        """Search `directory` first. `entry_module` is private even if installed, and may shadow the stdlib."""
        importlib.invalidate_caches()
        self._search_path = [str(directory.resolve())] if directory else []
        self._modules: dict[str, ModuleType] = {}
        self._shared_names: set[str] = set()
        self._entry_module = entry_module
        self._local_names = {module.name for module in pkgutil.iter_modules(self._search_path)}
        self._local_names -= sys.stdlib_module_names - {_get_top_level_name(entry_module)}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Replace the project modules in `sys.modules` with this scope's, and put its directory on `sys.path`."""
        with _import_lock, ignore_project_bytecode():
            hidden_modules = self._pop_private_modules()
            sys.modules.update(self._modules)
            sys.path[:0] = self._search_path
            try:
                yield
            finally:
                self._modules = self._pop_private_modules()
                sys.modules.update(hidden_modules)
                for directory in self._search_path:
                    with suppress(ValueError):
                        sys.path.remove(directory)

    def _pop_private_modules(self) -> dict[str, ModuleType]:
        names = set(sys.modules) - self._shared_names
        self._shared_names |= {name for name in names if not self._is_private(name)}
        return {name: sys.modules.pop(name) for name in names - self._shared_names}

    def _is_private(self, name: str) -> bool:
        top_level_name = _get_top_level_name(name)
        if top_level_name in _PROTECTED_MODULE_NAMES:
            return False
        if top_level_name in self._local_names:
            return True
        package, module = (getattr(sys.modules.get(key), "__dict__", {}) for key in (top_level_name, name))
        file = package.get("__file__") or module.get("__file__")
        locations = [file] if file else list(package.get("__path__") or ())
        return bool(locations) and (name == self._entry_module or all(map(is_project_file, locations)))


def find_source_files(file: Path) -> set[Path]:
    """Return `file` and the project files that it imports, directly or not, even inside a function."""
    with ImportScope(file.parent).activate():
        return _follow_imports([file])


def find_module_source_files(module_name: str, directory: Path) -> set[Path]:
    """Return the files of `module_name`, even if it is installed, and the project files that they import."""
    with ImportScope(directory, module_name).activate():
        return _follow_imports(file for file in _iter_module_files(module_name) if is_user_code(str(file)))


def _follow_imports(entry_files: Iterable[Path]) -> set[Path]:
    source_files: set[Path] = set()
    pending = list(entry_files)
    while pending:
        if (file := pending.pop().resolve()) not in source_files:
            source_files.add(file)
            pending += (imported for imported in _iter_imported_files(file) if is_project_file(str(imported)))
    return source_files


def _iter_imported_files(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except OSError, SyntaxError, ValueError:  # a compiled module has no imports to read
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _iter_module_files(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            for name in (f"{node.module or ''}.{alias.name}" for alias in node.names):
                if node.level:
                    yield from _iter_package_files(file.parents[node.level - 1], name)
                else:
                    yield from _iter_module_files(name)


def _iter_module_files(module_name: str) -> Iterator[Path]:
    """Yield the files of the dotted `module_name` and of its parent packages, without importing any."""
    top_level_name, _, submodule_name = module_name.partition(".")
    with suppress(ImportError, ValueError):  # the name is empty, or its module has no `__spec__`
        if spec := importlib.util.find_spec(top_level_name):
            if spec.origin and spec.has_location:
                yield Path(spec.origin)
            for directory in spec.submodule_search_locations or ():
                yield from _iter_package_files(Path(directory), submodule_name)


def _iter_package_files(directory: Path, submodule_name: str) -> Iterator[Path]:
    """Yield the files from the package in `directory` down to its dotted `submodule_name`."""
    candidates = [directory / "__init__.py"]
    for part in filter(None, submodule_name.split(".")):
        directory = directory / part
        candidates += directory / "__init__.py", directory.with_suffix(".py")
    return filter(Path.is_file, candidates)


def _get_top_level_name(name: str) -> str:
    return name.partition(".")[0]
