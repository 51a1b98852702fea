"""The `mw-eval collection` subcommands."""

from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.cli.common import (
    EXIT_NOT_PASSED,
    EncodingOption,
    SpecArgument,
    VersionOption,
    load_project_with_hooks,
)

if TYPE_CHECKING:
    from pytest_mailwoman.collection.corpus import Corpus
    from pytest_mailwoman.collection.formats import ReadOptions
    from pytest_mailwoman.registers.draw import ExclusionFilter


app = typer.Typer(
    name="collection", help="Make, check and correct collections of labelled addresses.", no_args_is_help=True
)

PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files of labelled rows, or folders.")]
CollectionArgument = Annotated[Path, typer.Argument(metavar="COLLECTION", help="A folder or a rows file.")]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder for the collection.")]
CountryOption = Annotated[str | None, typer.Option(metavar="CODE", help="The country of rows that name none.")]
LabelMapOption = Annotated[str | None, typer.Option(metavar="MAP", help="libpostal, usaddress or a YAML label map.")]
StreetConventionsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--street-convention",
        metavar="[CODE=]HOW",
        help="split (prefix, name and suffix) or folded (one whole street). Repeat it for each country.",
    ),
]


@app.command("import")
def run_import_command(
    paths: PathsArgument,
    output_directory: OutputDirectoryOption,
    name: Annotated[str | None, typer.Option(help="The collection's name. By default, that of the first PATH.")] = None,
    version: VersionOption = "v1",
    source: Annotated[str | None, typer.Option(help="The source of rows that name none.")] = None,
    licence: Annotated[
        str | None, typer.Option("--licence", "--license", help="The licence of the rows, for the manifest.")
    ] = None,
    labelled_by: Annotated[str | None, typer.Option(help="Who or what made the labels.")] = None,
    country: CountryOption = None,
    labels: LabelMapOption = None,
    conventions: StreetConventionsOption = None,
    encoding: EncodingOption = None,
    complete: Annotated[
        bool | None,
        typer.Option(
            "--complete/--partial",
            help="--complete: words without a label need none. --partial: every row lacks some labels.",
        ),
    ] = None,
    adversarial: Annotated[
        bool, typer.Option("--adversarial", help="Report these rows separately. They decide nothing.")
    ] = False,
    task: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Add every row to a task.")] = None,
) -> None:
    """Make a collection from labelled files. It says what became of every row."""
    from pytest_mailwoman.collection.importing import ImportOptions, import_collection

    name = name or paths[0].resolve().stem
    tasks = tuple(task or ())
    import_options = ImportOptions(name, version, source, licence, labelled_by, complete, adversarial, tasks)
    read_options = _build_read_options(country, labels, conventions, encoding)
    _print_escaped_lines(import_collection(paths, output_directory, read_options, import_options))


@app.command("check")
def run_check_command(
    paths: PathsArgument,
    country: CountryOption = None,
    labels: LabelMapOption = None,
    conventions: StreetConventionsOption = None,
    encoding: EncodingOption = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every case, not only the first few.")] = False,
) -> None:
    """List wrong labels in each PATH, and addresses that PATHs share. Exit 1 on a problem."""
    from pytest_mailwoman.collection.validation import validate_collections

    problem_count = 0
    for heading, findings in validate_collections(paths, _build_read_options(country, labels, conventions, encoding)):
        lines = [line for finding in findings for line in finding.format_lines(show_all)]
        _print_escaped_lines([heading, *(f"  {line}" for line in lines or ["nothing found"]), ""])
        problem_count += sum(len(finding.cases) for finding in findings if finding.is_error)
    print(f"{format_count(problem_count, 'problem')}." if problem_count else "No problems.")
    if problem_count:
        raise typer.Exit(EXIT_NOT_PASSED)


@app.command("split")
def run_split_command(
    path: CollectionArgument,
    output_directory: OutputDirectoryOption,
    selection_rate: Annotated[
        float, typer.Option("--selection", help="The share of groups for selection, from 0 to 1.")
    ] = 0.3,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="COUNTRY:REGION", help="Keep all of this region's rows among the deciding ones."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed gives another split.")] = 0,
    version: Annotated[str | None, typer.Option(help="The version's name. By default, it is unchanged.")] = None,
    country: CountryOption = None,
    labels: LabelMapOption = None,
    conventions: StreetConventionsOption = None,
) -> None:
    """Split a collection into deciding and selection rows. They go to DIR and DIR/selection."""
    from pytest_mailwoman.collection.importing import split_holdout_and_selection, write_split
    from pytest_mailwoman.collection.loading import SELECTION_DIRECTORY_NAME, load_collection
    from pytest_mailwoman.collection.rows import count_rows_and_groups

    collection = load_collection(path, _build_read_options(country, labels, conventions))
    holdout_rows, selection_rows = split_holdout_and_selection(collection.rows, selection_rate, hold_out or (), seed)
    write_split(collection, holdout_rows, selection_rows, output_directory, version)
    table = []
    for key, directory, rows in (
        ("collection:", output_directory, holdout_rows),
        ("selection:", output_directory / SELECTION_DIRECTORY_NAME, selection_rows),
    ):
        size = count_rows_and_groups(rows)
        table.append([key, str(directory), f"# {format_count(size.rows, 'row')}, {format_count(size.groups, 'group')}"])
    notes = [f"Note: {note}." for note in collection.notes]
    _print_escaped_lines([*notes, "Name the two in your spec:", *format_columns(table)])
    if not output_directory.is_absolute():
        _print_escaped_lines([f"Paths are relative to the spec: in release_specs/, write {'..' / output_directory}."])


@app.command("relabel")
def run_relabel_command(
    path: CollectionArgument,
    spreadsheet: Annotated[Path, typer.Argument(metavar="SHEET", help="A run's review.csv, marked under `right`.")],
    output_directory: OutputDirectoryOption,
    version: Annotated[str | None, typer.Option(help="The version's name. By default, v2 after v1.")] = None,
    labelled_by: Annotated[str | None, typer.Option(help="Who or what made the marks.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder, if SHEET is no longer in it.")
    ] = None,
    country: CountryOption = None,
    labels: LabelMapOption = None,
    conventions: StreetConventionsOption = None,
) -> None:
    """Make a new version with corrected labels. It shows both models' scores before and after."""
    from pytest_mailwoman.annotation.relabelling import relabel_collection

    options = _build_read_options(country, labels, conventions)
    report = report or spreadsheet.parent
    lines = relabel_collection(
        path, spreadsheet, output_directory, options, report_directory=report, version=version, labelled_by=labelled_by
    )
    _print_escaped_lines(lines)


@app.command("audit")
def run_audit_command(
    path: CollectionArgument,
    corpus: Annotated[list[Path], typer.Argument(metavar="CORPUS...", help="Rows files or Parquet files, or folders.")],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="Where the audit goes.")] = Path(
        "audit.json"
    ),
    text_field: Annotated[str, typer.Option(metavar="NAME", help="The corpus's address field.")] = "raw",
    country: CountryOption = None,
    labels: LabelMapOption = None,
    corpus_labels: Annotated[
        str | None, typer.Option(metavar="MAP", help="The corpus's label map. By default, that of --labels.")
    ] = None,
    encoding: EncodingOption = None,
) -> None:
    """Find the rows that are in a training corpus. The gate then leaves them out."""
    from pytest_mailwoman.collection.contamination import (
        audit_collection,
        format_audit_summary,
        read_audit,
        write_audit,
    )
    from pytest_mailwoman.collection.corpus import CorpusOptions
    from pytest_mailwoman.collection.loading import load_collection

    if output_path.exists():
        read_audit(output_path)  # only an earlier audit may be replaced
    collection = load_collection(path, _build_read_options(country, labels, None))
    label_map = dict(_build_read_options(None, corpus_labels or labels, None).label_map)
    audit = audit_collection(collection, corpus, output_path, CorpusOptions(text_field, label_map, encoding))
    write_audit(audit, output_path)
    summary = format_audit_summary(audit, collection)
    _print_escaped_lines([*summary, f"Wrote {output_path}. Name it in the spec's `collection.audit`."])


@app.command("coverage")
def run_coverage_command(spec: SpecArgument) -> None:
    """Count the rows of each country in a spec. Exit 1 if a required country has too few."""
    from pytest_mailwoman.planning.feasibility import compute_coverage
    from pytest_mailwoman.planning.terminal import format_coverage

    project = load_project_with_hooks(spec)
    collection = project.source.open_collection()
    entries = compute_coverage(project.spec, collection)
    audit_status = "audited" if collection.is_audited else "unaudited"
    _print_escaped_lines([f"{collection.name} {collection.version}, {audit_status}", "", *format_coverage(entries)])
    if any(entry.is_required and entry.is_insufficient for entry in entries):
        raise typer.Exit(EXIT_NOT_PASSED)


def _build_read_options(
    country: str | None, labels: str | None, conventions: list[str] | None, encoding: str | None = None
) -> ReadOptions:
    """Parse the command-line values. Each of `conventions` is `[CODE=]HOW`. An invalid value is an `InputError`."""
    from pytest_mailwoman.address.countries import parse_country_code
    from pytest_mailwoman.address.labels import load_label_map
    from pytest_mailwoman.collection.formats import ReadOptions
    from pytest_mailwoman.collection.formats.records import parse_street_convention

    try:
        conventions_by_country = {
            "*" if code in ("", "*") else parse_country_code(code): convention
            for code, _, convention_name in (argument.rpartition("=") for argument in conventions or ())
            if (convention := parse_street_convention(convention_name))
        }
        return ReadOptions(
            country and parse_country_code(country), load_label_map(labels, Path()), conventions_by_country, encoding
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def _print_escaped_lines(lines: Iterable[str]) -> None:
    print(*map(escape_control_characters, lines), sep="\n")


@app.command("draw")
def run_draw_command(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Address registers, or collections.")],
    output_directory: OutputDirectoryOption,
    country: Annotated[
        list[str] | None,
        typer.Option(metavar="CC", help="Draw only this country. Records that name no country are taken to be in it."),
    ] = None,
    per_country: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many addresses to draw from each country, at most.")
    ] = 2_000,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="COLLECTION",
            help="Leave out the streets of this collection. Given a spec, leave out all that it has used or audited.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed gives another draw.")] = 0,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help="The column that holds a field, such as street=road_name."),
    ] = None,
    name: Annotated[str, typer.Option(help="What results call the collection.")] = "drawn",
    version: VersionOption = "v1",
    source: Annotated[
        str | None, typer.Option(help="The rows' source. By default, the format's or the file's name.")
    ] = None,
    licence: Annotated[str | None, typer.Option("--licence", "--license", help="The register's terms.")] = None,
    credit: Annotated[str | None, typer.Option(help="Whom the register's terms ask you to name.")] = None,
    encoding: EncodingOption = None,
) -> None:
    """Make a collection from an address register. It takes one address from each street."""
    from pytest_mailwoman.address.countries import parse_country_code
    from pytest_mailwoman.collection.importing import create_directory_atomically, write_collection
    from pytest_mailwoman.collection.loading import prepare_rows
    from pytest_mailwoman.collection.manifest import read_manifest
    from pytest_mailwoman.registers.draw import DrawConfig, draw_rows, format_group_summary, format_record_summary
    from pytest_mailwoman.registers.records import parse_column_map
    from pytest_mailwoman.report.progress import ProgressDisplay

    try:
        countries = sorted({parse_country_code(code) for argument in country or () for code in argument.split(",")})
    except ValueError as error:
        raise InputError(str(error)) from None
    with create_directory_atomically(output_directory) as temporary_directory, closing(ProgressDisplay()) as progress:
        exclusions, corpora, notes = _load_exclusions(exclude or [])
        draw_config = DrawConfig(
            groups_per_country=per_country,
            countries=countries,
            seed=seed,
            exclusions=exclusions,
            corpora=corpora,
            columns=parse_column_map(column or ()),
            encoding=encoding,
            source=source,
            licence=licence,
            credit=credit,
        )
        result = draw_rows(sources, draw_config, progress)
        if not result.rows:
            cause = "no record is usable" if result.unusable_counts else "there are no records"
            if result.usable_count:
                cause = "every group is excluded. Add another register"
            raise InputError("\n".join([f"nothing was drawn: {cause}.", *format_record_summary(result)]))
        rows = prepare_rows(result.rows)[0]
        write_collection(temporary_directory, rows, name=name, version=version, sources=result.sources)
    lines = [*format_record_summary(result), "", *format_group_summary(result, draw_config), *notes, ""]
    lines += ["Name it in your spec, by its path from there:", "collection:", f"  path: {output_directory}"]
    print(*map(escape_control_characters, lines), f"  sha256: {read_manifest(output_directory)[1]}", sep="\n")


def _load_exclusions(paths: list[Path]) -> tuple[ExclusionFilter, list[Corpus], list[str]]:
    """Return a filter for the collections and ledgers at `paths`, the audited corpora, and notes on missing ones."""
    from pytest_mailwoman.collection.audited_corpus import AuditedCorpus
    from pytest_mailwoman.collection.contamination import read_audit
    from pytest_mailwoman.collection.corpus import Corpus
    from pytest_mailwoman.collection.loading import SELECTION_DIRECTORY_NAME, load_collection
    from pytest_mailwoman.gate.input_source import SpecInputSource
    from pytest_mailwoman.gate.ledger import Ledger
    from pytest_mailwoman.registers.draw import ExclusionFilter

    rows, ledger_fingerprints, audit_paths = [], [], []
    for path in paths:
        if path.suffix.lower() in (".yaml", ".yml"):
            source = load_project_with_hooks(str(path)).source
            ledger_fingerprints.append(Ledger.of(source.spec).read_all_fingerprints())
            members = (*(source.spec.collection or ()), *(source.spec.selection or ()))
            audit_paths += [member.audit for member in members if member.audit]
            if isinstance(source, SpecInputSource):  # without the audits, which are stale once the corpus has grown
                collections = chain.from_iterable(source.read_unpinned_collections().values())
                rows += [row for collection in collections for row in collection.rows]
            else:
                rows += source.open_collection().rows
                if source.spec.selection:
                    rows += source.open_collection(is_selection_run=True).rows
        else:
            rows += load_collection(path).rows
            if (path / SELECTION_DIRECTORY_NAME).is_dir():
                rows += load_collection(path / SELECTION_DIRECTORY_NAME).rows
    corpora, notes = [], []
    for audit_path in audit_paths:
        summary = read_audit(audit_path).corpus
        audited = AuditedCorpus(summary, audit_path)
        if (corpus := Corpus(audited.find_shards(), summary.options)).shards and corpus not in corpora:
            corpora.append(corpus)
        notes += [
            f"The corpus of {audit_path} cannot be reached at {path}, so its addresses were not excluded."
            for path in audited.unreachable_paths[:1]
        ]
    return ExclusionFilter(rows, ledger_fingerprints), corpora, notes
