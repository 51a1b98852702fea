"""Parameters and helpers that the commands share. The exit codes are pytest's."""

import atexit
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pytest_mailwoman.gate.plan import Project
    from pytest_mailwoman.parsers.predictor import Predictor

EXIT_NOT_PASSED = 1
EXIT_USAGE_ERROR = 4

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A bundle's folder, an ONNX file, npm:NAME@VERSION, recorded predictions, "
        "python:MODULE:FUNCTION, command:PROGRAM or a service's URL.",
        show_default=False,
    ),
]
SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help="A path, or a name in release_specs/.")]
SpecOption = Annotated[str, typer.Option("--spec", metavar="SPEC", help="A path, or a name in release_specs/.")]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="For files that are not Unicode, such as cp1252.")
]
VersionOption = Annotated[str, typer.Option(help="The name of this version of the collection.")]
NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write stored predictions.")]


def build_predictor(no_cache: bool = False) -> Predictor:
    """Return a predictor that shows its progress on standard error."""
    from pytest_mailwoman.parsers.predictor import Predictor
    from pytest_mailwoman.report.progress import ProgressDisplay

    progress = ProgressDisplay()
    atexit.register(progress.close)
    return Predictor(use_cache=not no_cache, progress=progress)


def load_project_with_hooks(spec: str) -> Project:
    """Load `spec` with the check types and transforms that the current directory's `conftest.py` adds."""
    from pytest_mailwoman.gate.plan import load_project
    from pytest_mailwoman.plugin.hooks import ProjectHooks

    return load_project(spec, hooks=ProjectHooks())
