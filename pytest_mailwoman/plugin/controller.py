"""The controller process: read the options, run the checks, and report the verdict as the last test."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import pytest
from _pytest.junitxml import xml_key  # no public hook can add to a test case

from pytest_mailwoman.base.concurrency import reduce_gc_frequency, reraise_ignored_interrupts
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.gate.inputs import RunConfig, RunInputs, is_selection_stage, load_inputs, load_plan
from pytest_mailwoman.gate.pipeline import RunResult, StoppedRun, execute_run
from pytest_mailwoman.gate.public_types import Run
from pytest_mailwoman.gate.reports import record_run, write_reports
from pytest_mailwoman.gate.shards import load_shards, record_shard
from pytest_mailwoman.gate.verdict import build_verdict
from pytest_mailwoman.parsers.models import stop_model_processes
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.plugin import FIXTURE_PROVIDER_KEY, disable_assertion_rewriting
from pytest_mailwoman.plugin.discovery import find_fixture_tests, is_ignored
from pytest_mailwoman.plugin.fixtures import FixtureProvider
from pytest_mailwoman.plugin.hooks import ProjectHooks
from pytest_mailwoman.plugin.items import (
    INTERRUPTED_MESSAGE,
    ROOT_NODE_ID,
    VERDICT_NODE_ID,
    CheckItemPlugin,
    ItemSelection,
    OutcomeTracker,
    SessionResults,
)
from pytest_mailwoman.plugin.output_directory import (
    acquire_output_directory,
    resolve_output_directory,
    should_run_tests,
)
from pytest_mailwoman.plugin.xdist_controller import WorkerPool
from pytest_mailwoman.report.causes import format_check_message
from pytest_mailwoman.report.formatting import format_headline, list_verdict_warnings
from pytest_mailwoman.report.progress import ProgressDisplay
from pytest_mailwoman.report.terminal import TerminalLine, format_run_footer, format_run_summary
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.spec.model import Spec

_DEFAULT_REPORT_CHARS = "fE"


@dataclass(frozen=True)
class PluginOptions:
    run_config: RunConfig
    output_directory: Path
    shard: tuple[int, int] | None
    shards_directory: Path | None


def read_plugin_options(config: pytest.Config) -> PluginOptions:
    cwd = config.invocation_params.dir

    def get_string(name: str) -> str | None:
        """Return `--mw-NAME`, or else its ini value, or None. An empty option is an `InputError`."""
        value: str | None = config.getoption(f"mw_{name}")
        if value == "":  # usually an unset shell variable, which must not silently select the default
            raise InputError(f"--mw-{name} is empty. Give it a value.")
        return value or str(config.getini(f"mw_{name}")) or None

    def get_path(name: str, *, force_ini_relative: bool = False) -> str | None:
        """Resolve an ini value against the ini file, if that path exists or `force_ini_relative` is set."""
        value = get_string(name)
        if value and config.inipath and not config.getoption(f"mw_{name}"):
            ini_relative_path = config.inipath.parent / value
            for path in (ini_relative_path, ini_relative_path.parent / "release_specs" / value):
                if force_ini_relative or path.exists():
                    return str(path)
        return value

    def get_flag(name: str) -> bool:
        return bool(config.getoption(f"mw_{name}") or config.getini(f"mw_{name}"))

    if (spec := get_path("spec")) is None:
        raise InputError("--mw-candidate needs a release spec. Add --mw-spec SPEC, or start with `mw-eval init`.")
    run_config = RunConfig(
        spec=spec,
        candidate=get_string("candidate") or "",
        baseline=get_path("baseline"),
        collection=get_path("collection"),
        is_selection_run=is_selection_stage(get_string("stage") or "confirmation", "--mw-stage"),
        allows_look=not get_flag("no_look"),
        focus=get_string("focus"),
        use_cache=not get_flag("no_cache"),
        reference=get_flag("reference"),
        cwd=cwd,
    )
    shard, shards_directory = get_string("shard"), get_path("shards", force_ini_relative=True)
    if shard and shards_directory:
        raise InputError("--mw-shard records one shard, and --mw-shards reads them all. Pass only one of the two.")
    get_string("report")  # rejects an empty value
    output_directory = resolve_output_directory(config, config.option)
    shards_path = cwd / shards_directory if shards_directory else None
    return PluginOptions(run_config, output_directory, _parse_shard_option(shard) if shard else None, shards_path)


def _parse_shard_option(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--mw-shard cannot be {text!r}. Write I/N, counting from 1, such as 1/4.")
    return int(match[1]), int(match[2])


@contextmanager
def _wrap_gate_call(config: pytest.Config) -> Iterator[None]:
    """Wrap a call into the gate. An `InputError` becomes a `UsageError`: exit code 4 and no traceback."""
    try:
        with disable_assertion_rewriting(config), reduce_gc_frequency(), reraise_ignored_interrupts():
            yield
    except InputError as error:
        raise pytest.UsageError("\n".join(map(escape_control_characters, str(error).split("\n")))) from None


class ControllerPlugin:
    @classmethod
    def register_plugins(cls, config: pytest.Config) -> None:
        """Read the options, acquire the output directory, load the plan and register the controller's plugins."""
        with _wrap_gate_call(config):
            options = read_plugin_options(config)
            if should_run_tests(config.option):
                acquire_output_directory(config, exclusive=not options.shard)
            controller = cls(config, options)
        config.pluginmanager.register(controller.item_plugin, "mailwoman-suite")
        if should_run_tests(config.option):
            for plugin in (controller, controller.outcome_tracker, controller.pool):
                config.pluginmanager.register(plugin, f"mailwoman-{type(plugin).__name__.lower()}")

    def __init__(self, config: pytest.Config, options: PluginOptions):
        self.config = config
        self.options = options
        self.pool = WorkerPool(lambda: self.item_plugin, lambda note: self.predictor.add_note(note))
        self.progress = ProgressDisplay(lambda text: self._write_lines([TerminalLine(text)]))
        self.plan = load_plan(options.run_config, ProjectHooks(config))
        self.predictor: Predictor = Predictor(
            use_cache=options.run_config.use_cache, pool=self.pool.parse_chunks, progress=self.progress
        )
        check_ids = [] if options.shard else [check.id for check in self.plan.checks]
        self.outcome_tracker = OutcomeTracker()
        self.item_plugin: CheckItemPlugin = CheckItemPlugin(config, check_ids, self._discover_tests())
        self._gate_run: RunResult | StoppedRun | None = None
        self._fixture_run: Run | None = None
        config.stash[FIXTURE_PROVIDER_KEY] = lambda: FixtureProvider(
            config, lambda: (self.inputs.models, self.predictor), lambda: self._fixture_run
        )
        self.verdict: Verdict | None = None
        self._is_finalized = False
        self._summary_lines: list[TerminalLine] = []
        self._final_lines: list[TerminalLine] = []

    @cached_property
    def inputs(self) -> RunInputs:
        inputs = load_inputs(self.plan, self.options.run_config)
        self.config.add_cleanup(partial(stop_model_processes, *inputs.models))
        return inputs

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        with _wrap_gate_call(self.config):
            self._header_lines = list(_format_header(self.plan.spec, self.inputs))
            if self.options.shards_directory:
                load_shards(self.plan, self.inputs, self.predictor, self.options.shards_directory)
        return (yield)

    def pytest_report_header(self) -> list[str]:
        return self._header_lines

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Run the checks and tests, then emit the verdict. By session end, pytest has already set its exit code."""
        try:
            with _wrap_gate_call(self.config):
                self._run_checks()
            result = yield
        except pytest.UsageError as error:
            self._is_finalized = True
            self._emit_verdict_report(session, "ERROR", f"ERROR: not approved. {error}")
            raise
        except BaseException:
            self.outcome_tracker.add_blocker(INTERRUPTED_MESSAGE)
            self._finalize_run(session)
            raise
        self._finalize_run(session)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Add a passing test's metrics to JUnit as `system-out`. Its schema allows no properties on a test case."""
        if (metrics := getattr(report, "mw_figures", None)) and (xml := self.config.stash.get(xml_key, None)):
            output = ElementTree.Element("system-out")
            output.text = metrics
            xml.node_reporter(report).append(output)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        option = self.config.option
        has_default_summary = option.reportchars == _DEFAULT_REPORT_CHARS and option.tbstyle != "no"
        if has_default_summary and not self.outcome_tracker.has_user_test_failure:
            terminalreporter.reportchars = ""  # it would only repeat the failures above
        is_quiet = self.config.get_verbosity() < 0 or self.config.option.no_header
        header_lines = self._header_lines if is_quiet and self._summary_lines else ()
        self._write_lines([*map(TerminalLine, header_lines), *self._summary_lines])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Finalize a run that never reached the test loop, and allow exit code 0 only if the run succeeded."""
        if not self._is_finalized:
            self.outcome_tracker.add_blocker(INTERRUPTED_MESSAGE)
            self._finalize_run(session)
        succeeded = self.verdict.verdict == "pass" if self.verdict else bool(self._final_lines)
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.OK if succeeded else pytest.ExitCode.TESTS_FAILED
        yield
        self._write_lines(self._final_lines)

    def _discover_tests(self) -> dict[str, list[str]]:
        """Return the test files to add to the run. One that the command line ignores stays pending."""
        config, fixture_tests = self.config, {}
        if self.options.shard or self.plan.focus is not None:
            return {}
        for path, names in find_fixture_tests(config).items():
            relative_path = os.path.relpath(path, config.invocation_params.dir)
            if not is_ignored(config, path):
                fixture_tests[relative_path] = sorted(names)
            elif any(str(arg).startswith("--ignore") for arg in config.invocation_params.args):
                self.outcome_tracker.pending_user_tests.add(relative_path)
        return fixture_tests

    def _run_checks(self) -> None:
        """Run the selected checks, with xdist's workers doing the inference if there are any."""
        try:
            selection = self.pool.wait_for_collection() if self.pool.has_workers else self.item_plugin.selection
            self.outcome_tracker.pending_user_tests.update(selection.fixture_test_ids)
            if shard := self.options.shard:
                path = record_shard(self.plan, self.inputs, self.predictor, *shard, self.options.output_directory)
                self._final_lines = [TerminalLine(f"NO VERDICT: recorded {path}. Gather all with --mw-shards.")]
            else:
                self.item_plugin.results = self._execute_gate_run(selection)
        finally:
            self.progress.close()
            self.pool.send_results(self.item_plugin.results)

    def _execute_gate_run(self, selection: ItemSelection) -> SessionResults:
        """Run the selected checks (all, if a test requests `mw_run`), and keep the run for the verdict and fixture."""
        check_ids = None if selection.needs_run_fixture else selection.check_ids
        run = self._gate_run = execute_run(self.plan, self.inputs, self.predictor, check_ids)
        results = self._build_session_results(run)
        if selection.needs_run_fixture:
            results.verdict = build_verdict(run)
            self._fixture_run = Run(results.verdict, run.iter_scored_rows)
            if self.pool.has_workers:
                results.rows = msgspec.json.encode(list(run.iter_scored_rows()))
        return results

    def _build_session_results(self, run: RunResult | StoppedRun) -> SessionResults:
        checks = dict(run.results)
        unpassed = [check for check in checks.values() if check.outcome != "pass"]
        explanations = run.cause_analyzer.explain_checks(unpassed) if unpassed and isinstance(run, RunResult) else {}
        output_directory = str(self.options.output_directory)
        messages = {
            check_id: "\n".join(format_check_message(check, explanations.get(check_id), output_directory))
            for check_id, check in checks.items()
        }
        return SessionResults(checks, messages)

    def _finalize_run(self, session: pytest.Session) -> None:
        """Build the verdict, write the reports and the history, and emit the verdict test. A shard has no verdict."""
        self._is_finalized = True
        if self.options.shard:
            return
        session_blockers = [*self.outcome_tracker.approval_blockers, *self.pool.approval_blockers]
        if pending_tests := self.outcome_tracker.pending_user_tests:
            test_name = min(pending_tests).partition("[")[0]  # a parameter may be an address
            session_blockers.append(f"A test of your own did not run: {test_name}. Run them all.")
        try:
            with _wrap_gate_call(self.config):
                run = self._gate_run or StoppedRun(self.plan, self.inputs, self.predictor)
                verdict = build_verdict(run, session_blockers, self.outcome_tracker.executed_check_ids)
                diagnosis, warnings = write_reports(run, verdict, self.options.output_directory)
                warnings += record_run(run, verdict)
        except pytest.UsageError as error:
            self._emit_verdict_report(session, "ERROR", f"ERROR: not approved. {error}")
            raise
        self.verdict = verdict
        verbose = self.config.get_verbosity() > 0
        self._summary_lines = [
            *format_run_summary(verdict, verbose=verbose),
            TerminalLine(f"reports: {self.options.output_directory}"),
            *(TerminalLine(escape_control_characters(warning), "yellow") for warning in warnings),
        ]
        self._final_lines = list(format_run_footer(verdict, diagnosis, verbose=verbose))
        label = {"pass": "PASS", "fail": "FAIL", "insufficient_evidence": "INSUFFICIENT"}[verdict.verdict]
        message = "\n".join([format_headline(verdict), *list_verdict_warnings(verdict)])
        self._emit_verdict_report(session, label, message)

    def _emit_verdict_report(self, session: pytest.Session, label: str, message: str) -> None:
        """Emit the verdict as a test, so that the terminal, JUnit and the exit code all follow it."""
        hook, location = self.config.hook, (ROOT_NODE_ID, None, "test_verdict")
        session.testscollected += 1
        hook.pytest_runtest_logstart(nodeid=VERDICT_NODE_ID, location=location)
        build_report = partial(pytest.TestReport, VERDICT_NODE_ID, location)
        hook.pytest_runtest_logreport(report=build_report({}, "passed", None, "setup"))
        if label == "PASS":
            report = build_report({}, "passed", None, "call", mw_label=label, mw_figures=message)
        else:
            report = build_report({}, "failed", message, "call", mw_label=label)
        hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logreport(report=build_report({}, "passed", None, "teardown"))
        hook.pytest_runtest_logfinish(nodeid=VERDICT_NODE_ID, location=location)

    def _write_lines(self, lines: Iterable[TerminalLine]) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            for text, colour, is_title in lines:
                markup = {colour: True} if colour else {}
                if is_title:
                    reporter.write_sep("=", text, **markup)
                else:
                    reporter.write_line(text, **markup)
            reporter.flush()


def _format_header(spec: Spec, inputs: RunInputs) -> Iterator[str]:
    collection = inputs.collection
    size = collection.size
    lines = [f"mailwoman spec: {spec.path} ({spec.name} {spec.version}, {spec.sha256[:12]})"]
    for role, model in (("candidate", inputs.candidate), ("baseline", inputs.baseline)):
        if role == "candidate" or model is not inputs.candidate:
            lines.append(f"{role}: {model.name} ({model.kind}, {(model.sha256 or 'known by its answers')[:20]})")
    lines.append(
        f"collection: {collection.name} {collection.version} ({format_count(size.rows, 'row')}, "
        f"{format_count(size.groups, 'group')}, {'audited' if collection.is_audited else 'unaudited'})"
    )
    return map(escape_control_characters, lines)
