"""The pytest plugin: options, argument handling and registration.

pytest loads this module in every run, so without a candidate it imports only pytest and the standard library.
"""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_mailwoman.gate.public_types import LoadedModel, Run
    from pytest_mailwoman.plugin.fixtures import FixtureProvider


FIXTURE_PROVIDER_KEY = pytest.StashKey[Callable[[], "FixtureProvider"]]()
_ADDOPTS_ENV_VAR = "PYTEST_ADDOPTS"
_INI_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")

# name, metavar (None for a flag), help
_OPTIONS = (
    ("spec", "SPEC", "the release spec: a path, or a name in release_specs/"),
    ("baseline", "MODEL", "use this model in place of the spec's baseline"),
    ("collection", "PATH", "use these rows in place of the spec's collection"),
    ("stage", "STAGE", "`selection` makes the run a trial, which never approves (default: confirmation)"),
    ("focus", "ID", "only measure the rows that share a regression example's pattern, or match a selector"),
    ("report", "DIR", "where verdict.json and the reports go (default: mw-report)"),
    ("shard", "I/N", "only record share I of N of the predictions, in the report folder"),
    ("shards", "DIR", "give the verdict from the shards recorded under DIR"),
    ("no_look", None, "refuse to read the deciding rows, for a job that does not commit the ledger"),
    ("no_cache", None, "neither read nor write stored predictions"),
    ("reference", None, "run each address singly and padded, as Mailwoman does; slower"),
)


def _format_flag(name: str) -> str:
    return f"--mw-{name.replace('_', '-')}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mailwoman", "gating an address-parser release")
    # An unset shell variable leaves an option empty. It is rejected later, so that the stale verdict is removed.
    value_kwargs: dict[str, Any] = {"nargs": "?", "const": ""}
    group.addoption("--mw-candidate", metavar="MODEL", help="the model to be judged; turns the gate on", **value_kwargs)
    for name, metavar, help_text in _OPTIONS:
        if metavar:
            group.addoption(_format_flag(name), metavar=metavar, help=help_text, **value_kwargs)
            parser.addini(f"mw_{name}", help_text)
        else:
            group.addoption(_format_flag(name), action="store_true", help=help_text)
            parser.addini(f"mw_{name}", help_text, type="bool", default=False)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    from pytest_mailwoman.plugin import hookspecs

    pluginmanager.add_hookspecs(hookspecs)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    if _list_passed_mw_options(early_config.known_args_namespace):
        from pytest_mailwoman.base.imports import ignore_project_bytecode

        stack = ExitStack()
        stack.enter_context(ignore_project_bytecode())
        early_config.add_cleanup(stack.close)
        flags = [_format_flag("candidate"), *(_format_flag(name) for name, metavar, _ in _OPTIONS if metavar)]
        _normalize_arguments(early_config, parser, args, flags)
        early_config.add_cleanup(lambda: _clean_up_aborted_run(early_config))
    return (yield)


def _list_passed_mw_options(options: Namespace) -> list[str]:
    names = ["candidate", *(name for name, _, _ in _OPTIONS)]
    return [name for name in names if getattr(options, f"mw_{name}", None) not in (None, False)]


def _clean_up_aborted_run(config: pytest.Config) -> None:
    """Remove the previous run's reports if this one ended before it acquired the output directory."""
    if _list_passed_mw_options(config.known_args_namespace) and not hasattr(config, "workerinput"):
        from pytest_mailwoman.plugin.output_directory import remove_stale_verdict

        remove_stale_verdict(config)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.mw_candidate is None:
        if names := _list_passed_mw_options(config.option):
            raise pytest.UsageError(f"{_format_flag(names[0])} needs a candidate model. Add --mw-candidate MODEL.")
    elif not config.option.help:
        with disable_assertion_rewriting(config):
            if hasattr(config, "workerinput"):
                from pytest_mailwoman.plugin.xdist_worker import WorkerPlugin

                WorkerPlugin.register_plugins(config)
            else:
                from pytest_mailwoman.plugin.controller import ControllerPlugin

                ControllerPlugin.register_plugins(config)


@pytest.fixture(scope="session")
def _mw_fixtures(pytestconfig: pytest.Config) -> FixtureProvider:
    if FIXTURE_PROVIDER_KEY not in pytestconfig.stash:
        pytest.skip("it needs a model to judge: add --mw-candidate MODEL and --mw-spec SPEC")
    return pytestconfig.stash[FIXTURE_PROVIDER_KEY]()


@pytest.fixture(scope="session")
def mw_candidate(_mw_fixtures: FixtureProvider) -> LoadedModel:
    """Return the candidate, configured by the spec. `.parse(text, country=None)` has `components` and `spans`."""
    return _mw_fixtures.load_candidate()


@pytest.fixture(scope="session")
def mw_baseline(_mw_fixtures: FixtureProvider) -> LoadedModel:
    """Return the baseline, configured by the spec. `.parse(text, country=None)` has `components` and `spans`."""
    return _mw_fixtures.load_baseline()


@pytest.fixture(scope="session")
def mw_run(_mw_fixtures: FixtureProvider) -> Run:
    """Return the gate's `verdict`, `checks` and `rows()`. They do not yet reflect the outcomes of your own tests."""
    return _mw_fixtures.get_run()


@contextmanager
def disable_assertion_rewriting(config: pytest.Config) -> Iterator[None]:
    """Suspend pytest's import hook, which rewrites every module of an installed plugin (hypothesis's too).

    Those modules contain no tests. Rewriting ignores pip's bytecode, and costs seconds per run if it cannot be cached.
    """
    hook: Any = getattr(config.pluginmanager, "rewrite_hook", None)
    if was_installed := hook in sys.meta_path:
        sys.meta_path.remove(hook)
    try:
        yield
    finally:
        if was_installed:
            sys.meta_path.insert(0, hook)


def _normalize_arguments(config: pytest.Config, parser: pytest.Parser, args: list[str], flags: Collection[str]) -> None:
    """Rewrite `FLAG VALUE` as `FLAG=VALUE` for `flags`, and restart pytest if it may have read the wrong ini file.

    pytest locates the ini file before it knows a plugin's options, so it takes a separate value for a test path and
    searches there. xdist takes it for a path that a remote worker must have.
    """
    cli_args = list(map(str, config.invocation_params.args))
    addopts = shlex.split(os.environ.get(_ADDOPTS_ENV_VAR, ""))
    joined_cli_args, joined_addopts = _join_option_values(cli_args, flags), _join_option_values(addopts, flags)
    if (joined_cli_args, joined_addopts) == (cli_args, addopts):
        return
    config.invocation_params = replace(config.invocation_params, args=tuple(joined_cli_args))
    if _is_ini_file_uncertain(config):
        config.pluginmanager.register(_RestartPlugin(joined_addopts))
        args.clear()  # this invocation is abandoned, so it must not load or run anything
        config.known_args_namespace = parser.parse_known_args(["--noconftest", "--capture=no"])


def _join_option_values(args: Iterable[str], flags: Collection[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in flags and not arg.startswith("-"):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def _is_ini_file_uncertain(config: pytest.Config) -> bool:
    """Return whether pytest might have chosen another ini file, had it not taken option values for test paths."""
    cwd = config.invocation_params.dir
    if config.known_args_namespace.file_or_dir:
        return True
    if config.inipath and config.inipath.parent == cwd:
        return False
    return any((directory / name).is_file() for directory in (cwd, *cwd.parents) for name in _INI_FILES)


class _RestartPlugin:
    def __init__(self, addopts: list[str]):
        self._addopts = addopts

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        invocation = config.invocation_params
        with pytest.MonkeyPatch.context() as patch, disable_assertion_rewriting(config):
            patch.setenv(_ADDOPTS_ENV_VAR, shlex.join(self._addopts))
            return pytest.main(list(invocation.args), plugins=invocation.plugins)
