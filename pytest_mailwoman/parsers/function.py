"""A Python callable as a model (`python:package.module:function`), imported afresh in a scope of its own."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_mailwoman.address.labels import LabelMap, parse_predicted_components, parse_spans
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.imports import ImportScope, find_module_source_files


def import_callable(target: str, relative_to: Path) -> Callable[..., Any]:
    """Import `module:function` from `relative_to` or the installed packages, wrapped to run in its `ImportScope`."""
    function, scope = _load_callable(target, relative_to)

    def call_in_scope(*arguments: object) -> Any:
        with scope.activate():
            return function(*arguments)

    return call_in_scope


def find_callable_source_files(reference: str, relative_to: Path = Path()) -> list[Path]:
    """Return the files of the module in `python:module:function` and of its project imports, sorted."""
    return sorted(find_module_source_files(reference.removeprefix("python:").partition(":")[0], relative_to))


def _load_callable(target: str, relative_to: Path) -> tuple[Callable[..., Any], ImportScope]:
    """Import `target` in a new scope. Return both, or raise `InputError`."""
    scope = ImportScope(relative_to, target.partition(":")[0])
    try:
        with scope.activate():
            function: object = pkgutil.resolve_name(target)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"python:{target} cannot be imported ({error!r}). Write it as python:package.module:function."
        ) from None
    if not callable(function):
        raise InputError(f"python:{target} is not callable. Write it as python:package.module:function.")
    return function, scope


class FunctionParser:
    cache_key = None  # a function's predictions can depend on state that cannot be hashed

    def __init__(self, target: str, relative_to: Path, label_map: LabelMap):
        self._name = f"python:{target}"
        self._function, self._import_scope = _load_callable(target, relative_to)
        self._label_map = label_map

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        with self._import_scope.activate():
            return [self._parse_text(text) for text in texts]

    def _parse_text(self, text: str) -> Parse:
        try:
            result = self._function(text)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self._name} raised {error!r} on {text!r}. Return {{}} for an address that has no parse."
            ) from None
        try:
            if isinstance(result, Mapping):
                return parse_predicted_components(text, result, self._label_map)
            if isinstance(result, list | tuple):
                return parse_spans(text, result, self._label_map)
            raise ValueError(f"it returned {result!r:.60}. Return a dict of components or a list of spans.")
        except ValueError as error:
            raise InputError(f"{self._name} on {text!r}: {error}") from None
