"""The checks as pytest items, one parametrized function per check type, and a record of those that ran."""

import os
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import pytest

from pytest_mailwoman.base.errors import format_suggestion
from pytest_mailwoman.report.formatting import format_check_summary, format_outcome_label
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import Verdict

ROOT_NODE_ID = "mailwoman"
VERDICT_NODE_ID = f"{ROOT_NODE_ID}::test_verdict"
INTERRUPTED_MESSAGE = "The run was stopped before its end."
# pytest prints node ids relative to the current directory, so a pasted one may have a path prefix.
_NODE_ID_ARGUMENT_PATTERN = re.compile(rf"(?:[^:]*[/\\])?({ROOT_NODE_ID}::.*)")
_CHECK_RESULT_KEY = pytest.StashKey[CheckResult]()
_TEST_STATUS_BY_LABEL = {
    "FINDING": ("finding", "f", "purple"),
    "UNCHECKED": ("unchecked", "u", "yellow"),
    "INSUFFICIENT": ("failed", "I", "yellow"),  # its own category would drop it from the FAILURES section
}


def format_node_id(check_id: str) -> str:
    check_type, _, name = check_id.partition("::")
    return f"{ROOT_NODE_ID}::test_{check_type}[{name}]"


class ItemSelection(NamedTuple):
    check_ids: Sequence[str]
    needs_run_fixture: bool
    """Whether a user test requests `mw_run`."""
    fixture_test_ids: Sequence[str] = ()
    """The node ids of the user's tests that use a fixture of the plugin, even if deselected."""


class SessionResults(msgspec.Struct):
    """The results that the tests need, in a form that can be sent to a worker."""

    checks: dict[str, CheckResult] = {}
    messages: dict[str, str] = msgspec.field(default_factory=dict, name="stories")
    """The full message of each check's test, by check id."""
    verdict: Verdict | None = None
    rows: bytes = b"[]"
    """The scored rows as JSON. They and `verdict` are sent only if a test requests `mw_run`."""


class CheckItemPlugin:
    def __init__(self, config: pytest.Config, check_ids: Sequence[str], fixture_tests: Mapping[str, Sequence[str]]):
        """`fixture_tests` is the result of `find_fixture_tests`, with paths relative to the current directory."""
        self.check_ids, self.fixture_tests = check_ids, fixture_tests
        self._names_by_path = {_resolve_path(config, path): set(names) for path, names in fixture_tests.items()}
        self._fixture_items: list[pytest.Item] = []
        self._unrelated_items: set[pytest.Item] = set()
        self.results = SessionResults()
        self.selection = ItemSelection([], needs_run_fixture=False)
        self._config = config
        node_ids_by_arg = {arg: match[1] for arg in config.args if (match := _NODE_ID_ARGUMENT_PATTERN.fullmatch(arg))}
        self._requested_node_ids = list(node_ids_by_arg.values())
        has_arguments = config.args_source == pytest.Config.ArgsSource.ARGS
        self._test_paths = [arg for arg in config.args if has_arguments and arg not in node_ids_by_arg]
        self._has_check_filter = bool(self._requested_node_ids) and VERDICT_NODE_ID not in self._requested_node_ids
        for arg in self._requested_node_ids:
            if arg != VERDICT_NODE_ID and not any(_matches_check(arg, check_id) for check_id in check_ids):
                suggestion = format_suggestion(arg, map(format_node_id, check_ids))
                raise pytest.UsageError(f"{arg} is not a check of this spec. {suggestion}")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Collect only named paths and files that use the fixtures, so an unrelated broken test cannot stop a run."""
        self._config.args = [*self._test_paths, *(() if self._has_check_filter else self.fixture_tests)]
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            module = pytest.Module.from_parent(collector, path=collector.path, name=ROOT_NODE_ID, nodeid=ROOT_NODE_ID)
            module.obj = self._build_test_module()
            report.result.append(module)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if (names := self._names_by_path.get(item.path)) is None:
            return
        if names & {getattr(item, "originalname", ""), *getattr(item, "fixturenames", ())}:
            self._fixture_items.append(item)
        elif not any(_matches_test(arg, item) for arg in self._test_paths):
            self._unrelated_items.add(item)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item not in self._unrelated_items]
        if self._has_check_filter:
            deselected = [
                item
                for item in items
                if (check_id := _get_check_id(item))
                and not any(_matches_check(arg, check_id) for arg in self._requested_node_ids)
            ]
            self._config.hook.pytest_deselected(items=deselected)
            deselected_set = set(deselected)
            items[:] = [item for item in items if item not in deselected_set]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if not self._config.option.setuponly:
            check_ids = [check_id for item in session.items if (check_id := _get_check_id(item))]
            needs_run_fixture = any("mw_run" in getattr(item, "fixturenames", ()) for item in session.items)
            self.selection = ItemSelection(check_ids, needs_run_fixture, [item.nodeid for item in self._fixture_items])
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Add the check's id, label and message to the report, as strings that xdist can send to the controller."""
        report = yield
        if check_id := _get_check_id(item):
            report.__dict__["mw_check"] = check_id
            if (result := item.stash.get(_CHECK_RESULT_KEY, None)) and report.when == "call":
                report.__dict__["mw_label"] = format_outcome_label(result)
                message = self.results.messages[check_id]
                if report.passed:
                    report.__dict__["mw_figures"] = message
                elif report.skipped and not hasattr(report, "wasxfail"):
                    report.longrepr = (ROOT_NODE_ID, 0, message)
                elif report.failed and result.outcome != "pass":
                    report.longrepr = message
        return report

    def _build_test_module(self) -> ModuleType:
        module = ModuleType(ROOT_NODE_ID)
        check_ids_by_type: dict[str, list[str]] = {}
        for check_id in self.check_ids:
            check_ids_by_type.setdefault(check_id.partition("::")[0], []).append(check_id)
        for check_type, check_ids in check_ids_by_type.items():
            names = [check_id.partition("::")[2] for check_id in check_ids]
            test_check = pytest.mark.parametrize("mw_check", check_ids, ids=names)(self._build_test_function())
            setattr(module, f"test_{check_type}", test_check)
        return module

    def _build_test_function(self) -> Callable[..., None]:
        def test_check(mw_check: str, request: pytest.FixtureRequest) -> None:
            if (result := self.results.checks.get(mw_check)) is None:
                pytest.fail(f"INSUFFICIENT {mw_check}. It has no result.", pytrace=False)
            request.node.stash[_CHECK_RESULT_KEY] = result
            if result.outcome != "pass" and result.decides and result.ran:
                pytest.fail(format_check_summary(result), pytrace=False)
            if result.outcome != "pass":
                pytest.skip(format_check_summary(result))

        test_check.__test__ = True  # type: ignore[attr-defined]  # overrides the project's python_functions
        return test_check


def _get_check_id(item: Any) -> str | None:
    is_check_item = item.nodeid.startswith(f"{ROOT_NODE_ID}::") and hasattr(item, "callspec")
    return item.callspec.params.get("mw_check") if is_check_item else None


def _matches_check(arg: str, check_id: str) -> bool:
    """Return whether `arg` is the check's node id, with or without its `[NAME]` parameter."""
    return arg in (format_node_id(check_id), format_node_id(check_id).partition("[")[0])


def _matches_test(arg: str, item: pytest.Item) -> bool:
    """Return whether the command-line argument `arg`, a path or a node id, selects the user's test `item`."""
    path, separator, name = arg.partition("::")
    item_name = item.nodeid.partition("::")[2]
    has_name = not separator or f"{item_name}::".startswith((f"{name}::", f"{name}["))
    return has_name and item.path.is_relative_to(_resolve_path(item.config, path))


def _resolve_path(config: pytest.Config, path: str) -> Path:
    """Return `path` as pytest spells an item's: absolute and normalized, with its symbolic links."""
    return Path(os.path.normpath(config.invocation_params.dir / path))


class OutcomeTracker:
    """Records which checks ran as tests, and the approval blockers that arise from the pytest session."""

    def __init__(self) -> None:
        self.executed_check_ids: set[str] = set()
        self.pending_user_tests: set[str] = set()
        """The user's tests that use a fixture of the plugin, and have no outcome yet."""
        self.approval_blockers: list[str] = []
        self.has_user_test_failure = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._record_first_user_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid == VERDICT_NODE_ID:
            return
        if not report.nodeid.startswith(f"{ROOT_NODE_ID}::"):
            self._record_first_user_failure(report)
            if report.when == "call" or not report.passed:
                self.pending_user_tests.discard(report.nodeid)
            return
        label = getattr(report, "mw_label", None)
        if label:
            self.executed_check_ids.add(report.__dict__["mw_check"])
        if str(report.outcome) == "rerun":
            self.add_blocker("Checks were rerun, and only a run without second tries can approve.")
        elif report.failed and label not in ("FAIL", "INSUFFICIENT"):
            self.add_blocker(f"{report.nodeid} met an error outside its check. Fix that, and run again.")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        label = getattr(report, "mw_label", "")
        if report.nodeid == VERDICT_NODE_ID and label:  # no letter: the progress line has already ended
            status_word = "PASSED" if report.passed else "FAILED"
            colour = "green" if report.passed else _TEST_STATUS_BY_LABEL.get(label, ("", "", "red"))[2]
            return report.outcome, "", (label if label in _TEST_STATUS_BY_LABEL else status_word, {colour: True})
        if label not in _TEST_STATUS_BY_LABEL or report.passed or str(report.outcome) == "rerun":
            return None
        category, letter, colour = _TEST_STATUS_BY_LABEL[label]
        return category, letter, (label, {colour: True})

    def pytest_keyboard_interrupt(self) -> None:
        self.add_blocker(INTERRUPTED_MESSAGE)

    def _record_first_user_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed and not self.has_user_test_failure:
            self.has_user_test_failure = True
            test_name = report.nodeid or "see the error above"
            self.add_blocker(f"A test of your own failed in the same run: {test_name}. Fix that, and run again.")

    def add_blocker(self, reason: str) -> None:
        if reason not in self.approval_blockers:
            self.approval_blockers.append(reason)
