"""The output directory of a pytest run. The previous verdict is removed however early the run stops."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.report.directory import ReportDirectory

_NO_RUN_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow", "help", "version")
_ACQUIRED_KEY = pytest.StashKey[bool]()


def should_run_tests(options: Namespace) -> bool:
    """Return False for an invocation that only prints information, such as `--collect-only` or `--help`."""
    return not any(getattr(options, name, None) for name in _NO_RUN_OPTIONS)


def resolve_output_directory(config: pytest.Config, options: Namespace) -> Path:
    """Return the `--mw-report` directory. A path in an ini file is relative to that file."""
    cwd, ini_value = config.invocation_params.dir, str(config.getini("mw_report"))
    if ini_value and config.inipath and not options.mw_report:
        return config.inipath.parent / files.expand_user(ini_value)
    return cwd / files.expand_user(options.mw_report or ini_value or "mw-report")


def acquire_output_directory(config: pytest.Config, *, exclusive: bool) -> None:
    """Remove the previous run's reports and JUnit file. If `exclusive`, lock the directory until pytest exits."""
    config.stash[_ACQUIRED_KEY] = True
    directory = ReportDirectory(resolve_output_directory(config, config.option))
    config.add_cleanup(directory.release)
    directory.acquire(exclusive=exclusive, stale_paths=_get_junit_paths(config.option))


def remove_stale_verdict(config: pytest.Config) -> None:
    """Remove old reports if the run never acquired its directory. Suppress errors, which would hide its own."""
    options = config.known_args_namespace
    directory = ReportDirectory(resolve_output_directory(config, options))
    if should_run_tests(options) and _ACQUIRED_KEY not in config.stash and directory.path.is_dir():
        with suppress(InputError):
            directory.acquire(stale_paths=_get_junit_paths(options))
        directory.release()


def _get_junit_paths(options: Namespace) -> list[Path]:
    """Return the JUnit file's path, if any. pytest leaves the previous file if it stops early."""
    path = getattr(options, "xmlpath", None)
    return [Path(path)] if path else []
