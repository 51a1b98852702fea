"""The public Python API. Every other module is private."""

import os
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Literal

from pytest_mailwoman.base import files
from pytest_mailwoman.base.concurrency import reraise_ignored_interrupts
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.imports import ImportScope
from pytest_mailwoman.base.yaml import Section
from pytest_mailwoman.checks.metamorphic.transform import Edit, Transform, substitute
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.check import Context, Kind, share_checks
from pytest_mailwoman.gate.inputs import RunConfig, is_selection_stage, load_inputs, load_plan
from pytest_mailwoman.gate.models import resolve_model
from pytest_mailwoman.gate.pipeline import execute_run
from pytest_mailwoman.gate.plan import load_project
from pytest_mailwoman.gate.public_types import LoadedModel, ParsedAddress, Run
from pytest_mailwoman.gate.reports import record_run, write_reports
from pytest_mailwoman.gate.verdict import build_verdict
from pytest_mailwoman.gate.verification import load_verdict
from pytest_mailwoman.parsers.models import open_model, stop_model_processes
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.plugin.discovery import find_fixture_tests
from pytest_mailwoman.plugin.hooks import ProjectHooks, load_pytest_config
from pytest_mailwoman.report.directory import OUTCOMES_FILENAME, ReportDirectory
from pytest_mailwoman.report.html import html_table
from pytest_mailwoman.report.progress import ProgressDisplay
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import read_scored_rows
from pytest_mailwoman.spec.fields import SpecPath
from pytest_mailwoman.spec.model import Requirement
from pytest_mailwoman.spec.selector import Selector

__all__ = [
    "CheckResult",
    "Context",
    "Edit",
    "InputError",
    "Kind",
    "LoadedModel",
    "ParsedAddress",
    "Requirement",
    "Row",
    "Run",
    "Section",
    "Selector",
    "SpecPath",
    "Transform",
    "evaluate",
    "html_table",
    "load_model",
    "load_run",
    "share_checks",
    "substitute",
]

_PathLike = str | os.PathLike[str]


def evaluate(
    spec: _PathLike,
    candidate: _PathLike,
    *,
    baseline: _PathLike | None = None,
    collection: _PathLike | None = None,
    stage: Literal["confirmation", "selection"] = "confirmation",
    report: _PathLike | None = "mw-report",
    cache: bool = True,
    reference: bool = False,
) -> Run:
    """Run the gate that `pytest --mw-candidate` runs, with the same cache, history and rules.

    Check types and transforms come from the `conftest.py` that pytest would load in the current directory.
    It, its imports and any `python:` model or resolver are imported afresh. No test is run, so if the project
    has tests that use the plugin's fixtures, only pytest can approve.

    Args:
        spec: A path, or a name in `release_specs/`.
        candidate: Any kind of MODEL.
        baseline: Overrides the spec's baseline. Only the configured one can approve.
        collection: Overrides the spec's collection. Only the configured one can approve.
        stage: `selection` makes it a selection run, which reads the selection set and never approves.
        report: The directory for `verdict.json` and the reports, or None to write none.
        cache: Read and write cached predictions.
        reference: Run every row in reference mode (singly and padded, as Mailwoman does), which is slower.

    Returns:
        The run. A fail or insufficient evidence is returned, not raised.

    Raises:
        InputError: An argument, the spec, the data or a model is invalid.

    Example:
        >>> from pytest_mailwoman.api import evaluate
        >>> run = evaluate("example.yaml", "examples/models/newer")
        >>> run.verdict, run.approved
        ('pass', True)
    """
    if isinstance(candidate, LoadedModel) or isinstance(baseline, LoadedModel):
        raise InputError("`evaluate` opens the models itself. Pass the argument of `load_model`, not a `LoadedModel`.")
    report_directory = None if report is None else ReportDirectory(files.expand_user(os.fspath(report)))
    with ExitStack() as cleanup:
        progress = cleanup.enter_context(closing(ProgressDisplay()))
        if report_directory:
            cleanup.callback(report_directory.release)
            report_directory.acquire()
        run_config = RunConfig(
            spec=os.fspath(spec),
            candidate=os.fspath(candidate),
            baseline=None if baseline is None else os.fspath(baseline),
            collection=None if collection is None else os.fspath(collection),
            is_selection_run=is_selection_stage(stage, "`stage`"),
            use_cache=cache,
            reference=reference,
            cwd=Path.cwd(),
        )
        cleanup.enter_context(ImportScope().activate())
        with reraise_ignored_interrupts():
            blockers = [] if run_config.is_selection_run else _list_test_blockers()
            plan = load_plan(run_config, ProjectHooks())
            inputs = load_inputs(plan, run_config)
            cleanup.callback(stop_model_processes, *inputs.models)
            result = execute_run(plan, inputs, Predictor(use_cache=cache, progress=progress))
        verdict = build_verdict(result, blockers)
        warnings = write_reports(result, verdict, report_directory.path).warnings if report_directory else []
        warnings += record_run(result, verdict)
    run = Run(verdict, result.iter_scored_rows)
    run.qualifiers += warnings
    return run


def _list_test_blockers() -> list[str]:
    """Return an approval blocker if the project has a test that uses the plugin's fixtures."""
    paths = list(find_fixture_tests(load_pytest_config("--noconftest", "--override-ini=addopts=")))
    return [f"A test of your own did not run: {path.name}. Run the gate with pytest." for path in paths[:1]]


def load_run(folder: _PathLike = "mw-report") -> Run:
    """Read a finished run from its report directory. No model or collection is needed.

    Args:
        folder: The directory that `--mw-report` or `evaluate` wrote.

    Returns:
        The run, as it was when it finished.

    Raises:
        InputError: The directory contains no verdict, or the verdict was edited.

    Example:
        >>> from pytest_mailwoman.api import load_run
        >>> load_run("mw-report").approved
        True
    """
    path = files.expand_user(os.fspath(folder)).absolute()
    verdict = load_verdict(path)
    outcomes_path = (path if path.is_dir() else path.parent) / OUTCOMES_FILENAME
    rows = list(read_scored_rows(outcomes_path)) if outcomes_path.exists() else []  # a later run replaces the file
    return Run(verdict, partial(iter, rows))


def load_model(model: _PathLike, *, spec: _PathLike | None = None, cache: bool = True) -> LoadedModel:
    """Open a model of any kind.

    Args:
        model: Any value that `--mw-candidate` accepts.
        spec: Supplies the input mode and overlays. Its baseline supplies the files that a bare ONNX file lacks.
        cache: Read and write cached predictions.

    Returns:
        A model whose `parse(text, country=None)` returns `components` and `spans`.

    Raises:
        InputError: The model or the spec cannot be read.

    Example:
        >>> from pytest_mailwoman.api import load_model
        >>> load_model("examples/models/newer").parse("Lindenweg 4, 24103 Kiel").components
        {'street': 'Lindenweg', 'house_number': '4', 'postcode': '24103', 'locality': 'Kiel'}
    """
    name = os.fspath(model)
    if spec is None:
        opened_model = open_model(name)
    else:
        with ImportScope().activate():
            opened_model = resolve_model(name, load_project(os.fspath(spec), hooks=ProjectHooks()).spec)
    return LoadedModel(opened_model, Predictor(use_cache=cache))
