"""The commands that read the results of finished runs: `errors`, `verify` and `history`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.cli.common import EXIT_NOT_PASSED, SpecOption, load_project_with_hooks

if TYPE_CHECKING:
    from pytest_mailwoman.gate.ledger import Ledger
    from pytest_mailwoman.results.diagnosis import ErrorExplanation
    from pytest_mailwoman.results.verdict import Verdict


app = typer.Typer()

ReportDirectoryArgument = Annotated[Path, typer.Argument(metavar="[REPORT_DIR]", help="A run's report folder.")]
_EXPORTED_ROWS_WARNING = (
    "The ledger records them. Wherever they are deciding rows, their groups count as errors of every later candidate. "
    "So export from a trial (--mw-stage selection), or decide on new rows."
)


@app.command("errors")
def run_errors_command(
    report_directory: ReportDirectoryArgument = Path("mw-report"),
    check: Annotated[
        str | None, typer.Option(metavar="ID", help="The id of a check, loss or gain. Without it, the ids are listed.")
    ] = None,
    cause: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the rows of this cause.")] = None,
    rows: Annotated[str | None, typer.Option(metavar="WHICH", help="Which rows to show: missed, lost or won.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="How many rows to show.")] = 10,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", help="Write them all, as labelled rows (.jsonl) or regression examples (.yaml)."
        ),
    ] = None,
    spec: Annotated[
        str | None, typer.Option("--spec", metavar="SPEC", help="For --out, if the run's spec is now elsewhere.")
    ] = None,
) -> None:
    """Show a check's wrong rows and their causes. It needs a finished run, and no model."""
    from pytest_mailwoman.base import files
    from pytest_mailwoman.gate.history import redact_model_names
    from pytest_mailwoman.gate.row_changes import record_export
    from pytest_mailwoman.gate.verification import load_verdict
    from pytest_mailwoman.report.errors import (
        encode_exported_rows,
        format_explanation_heading,
        format_explanation_overview,
        format_scored_row,
        read_diagnosis,
        read_scored_rows_by_index,
        resolve_explanation,
    )
    from pytest_mailwoman.report.formatting import format_headline, list_notes_and_warnings

    verdict = redact_model_names(load_verdict(report_directory))
    report_directory = report_directory if report_directory.is_dir() else report_directory.parent
    diagnosis = read_diagnosis(report_directory)
    if check is None:
        if cause or rows or output_path:
            raise InputError("--cause, --rows and --out need a --check. `mw-eval errors` alone lists the ids.")
        overview = format_explanation_overview(diagnosis)
        print(*overview, *list_notes_and_warnings(verdict), format_headline(verdict), sep="\n")
        return
    explanation = resolve_explanation(check, rows, verdict, diagnosis)
    indices = _select_row_indices(explanation, cause)
    scored_rows = read_scored_rows_by_index(report_directory, indices if output_path else indices[:limit])
    if output_path:
        content = encode_exported_rows(output_path, scored_rows, explanation.id)
        with files.open_atomic_writer(output_path) as stream:  # the file appears only once the export is recorded
            stream.write(content)
            record_export(_open_ledger(verdict, spec), [row.to_row() for row in scored_rows])
    print(*format_explanation_heading(explanation, verdict, diagnosis), sep="\n")
    for row in scored_rows[:limit]:
        print("", *format_scored_row(row), sep="\n")
    print(f"\nShown: {min(limit, len(indices)):,} of {format_count(len(indices), 'row')}. See --limit and --out.")
    print(*list_notes_and_warnings(verdict), format_headline(verdict), sep="\n")
    if output_path:
        print(escape_control_characters(f"Wrote {format_count(len(scored_rows), 'row')} to {output_path}."))
        print(_EXPORTED_ROWS_WARNING)


def _open_ledger(verdict: Verdict, spec_name: str | None) -> Ledger:
    """Return the ledger of `spec_name`, by default the spec as the run named it. It must have the run's `name`."""
    from pytest_mailwoman.gate.ledger import Ledger

    advice = "--out records the rows in the ledger of the run's spec. Name that spec in --spec."
    try:
        spec = load_project_with_hooks(spec_name or verdict.spec.path).spec
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from None
    if spec.name != verdict.spec.name:
        raise InputError(f"the run was under {verdict.spec.name}, not {spec.name}. {advice}", spec.path)
    return Ledger.of(spec)


def _select_row_indices(explanation: ErrorExplanation, cause_number: int | None) -> list[int]:
    """Return the row indices of one cause, or of all. Examples come first, so that a few rows show every cause."""
    causes = explanation.causes
    if cause_number is None:
        return list(dict.fromkeys([*(cause.example for cause in causes), *explanation.rows]))
    if cause_number > len(causes):
        raise InputError(f"{explanation.id} has {format_count(len(causes), 'cause')}. Give a lower --cause.")
    return list(dict.fromkeys([causes[cause_number - 1].example, *causes[cause_number - 1].rows]))


@app.command("verify")
def run_verify_command(
    verdict: Annotated[Path, typer.Argument(metavar="VERDICT", help="A run's verdict.json, or its folder.")],
    candidate: Annotated[str, typer.Option(metavar="MODEL", help="The model about to be published.")],
    spec: SpecOption,
) -> None:
    """Exit 0 only if this model is approved under this spec."""
    from pytest_mailwoman.base.redaction import redact_text
    from pytest_mailwoman.gate.history import redact_model_names
    from pytest_mailwoman.gate.verification import verify_approval
    from pytest_mailwoman.report.formatting import list_notes_and_warnings

    project = load_project_with_hooks(spec)
    loaded_verdict, blockers = verify_approval(verdict, candidate, project)
    notes = list_notes_and_warnings(redact_model_names(loaded_verdict)) if loaded_verdict else ()
    for line in dict.fromkeys([*notes, *map(escape_control_characters, blockers)]):
        print(line)
    if blockers or not loaded_verdict:
        print("NOT APPROVED. Run the gate on this model and spec.")
        raise typer.Exit(EXIT_NOT_PASSED)
    message = f"APPROVED: {redact_text(candidate)} under {project.spec.name} {project.spec.version}"
    print(escape_control_characters(message))


@app.command("history")
def run_history_command(
    spec: Annotated[
        str | None, typer.Option("--spec", metavar="SPEC", help="Only runs of specs with this one's name.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Each run's record, one per line.")] = False,
) -> None:
    """Show past runs by collection version and model."""
    from pytest_mailwoman.gate.history import History, redact_model_names
    from pytest_mailwoman.report.terminal import HistoryTables
    from pytest_mailwoman.results.verdict import parse_verdict

    loaded_spec = load_project_with_hooks(spec).spec if spec else None
    history = History(loaded_spec.history if loaded_spec else None)
    tables = HistoryTables()
    for record in history.iter_run_records():
        stored_verdict = parse_verdict(record, history.path)
        verdict = redact_model_names(stored_verdict)
        if loaded_spec and verdict.spec.name != loaded_spec.name:
            continue
        if as_json:
            print((record if verdict is stored_verdict else verdict.to_json().decode()).replace("\n", ""))
        else:
            tables.add_verdict(verdict)
    if not as_json:
        print(*tables.format_lines(), f"{len(tables)} on record in {history.path}", sep="\n")
