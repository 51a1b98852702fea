"""Call the hooks of a project's `conftest.py`, inside or outside a pytest run."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_mailwoman.base.errors import InputError, wrap_user_errors
from pytest_mailwoman.base.imports import find_source_files, ignore_project_bytecode, is_project_file
from pytest_mailwoman.evaluation.check import Hooks


class ProjectHooks(Hooks):
    """The project's hooks. Without a `config`, the first use loads pytest's configuration for the current directory."""

    def __init__(self, config: pytest.Config | None = None):
        self._config = config
        self.are_loaded = config is not None
        self._source_files: dict[str, list[Path]] = {}

    def call_hook(self, name: str) -> Sequence[Any]:
        with wrap_user_errors(f"{name} must return a list, but failed"):
            return [item for hook_result in getattr(self._hook_relay, name)() for item in hook_result]

    def list_source_files(self, name: str) -> Sequence[Path]:
        if name not in self._source_files:  # once, since collecting tests loads more conftests and extends `sys.path`
            filenames = (
                getattr(hook.plugin, "__file__", None) or inspect.getfile(inspect.unwrap(hook.function))
                for hook in getattr(self._hook_relay, name).get_hookimpls()
            )
            hook_files = map(Path, filter(is_project_file, filenames))
            self._source_files[name] = sorted({path for file in hook_files for path in find_source_files(file)})
        return self._source_files[name]

    @cached_property
    def _hook_relay(self) -> Any:
        return (self._config or load_pytest_config()).hook


def load_pytest_config(*options: str) -> pytest.Config:
    """Load pytest's configuration for the current directory, with the command-line `options`, and run no test."""
    configs: list[pytest.Config] = []
    search_path: list[str] = []

    class ConfigCapturePlugin:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> int:
            configs.append(config)
            search_path.extend(sys.path)
            return pytest.ExitCode.OK

    with redirect_stdout(sys.stderr), ignore_project_bytecode():
        exit_code = pytest.main(["--capture=no", "--collect-only", "--assert=plain", *options], [ConfigCapturePlugin()])
    if exit_code != pytest.ExitCode.OK:
        raise InputError("pytest could not load this project's configuration. Correct the error above.")
    sys.path[:] = dict.fromkeys(search_path)  # pytest has removed its `pythonpath`, from which the hooks may import
    return configs[0]
