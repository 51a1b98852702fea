"""`mw-eval gazetteer` and `mw-eval oracle`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pytest_mailwoman.cli.common import (
    EXIT_NOT_PASSED,
    ModelArgument,
    NoCacheOption,
    SpecOption,
    build_predictor,
    load_project_with_hooks,
)

app = typer.Typer()
gazetteer_app = typer.Typer(help="Build a database of places, for geocoding claims.", no_args_is_help=True)
app.add_typer(gazetteer_app, name="gazetteer")

SourcePaths = list[str] | None


@gazetteer_app.command("build")
def run_build_command(
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The SQLite file to write.")],
    sources: Annotated[
        SourcePaths,
        typer.Argument(metavar="SOURCE...", help="GeoNames, GeoJSON, TopoJSON or shapefiles of localities."),
    ] = None,
    regions: Annotated[SourcePaths, typer.Option(metavar="SOURCE", help="Shapes that are regions.")] = None,
    postcodes: Annotated[SourcePaths, typer.Option(metavar="SOURCE", help="Shapes that are postcodes.")] = None,
    country: Annotated[str, typer.Option(metavar="CC", help="For shapes that name no country.")] = "",
    region: Annotated[str, typer.Option(metavar="NAME", help="For shapes that name no region.")] = "",
    name_field: Annotated[str, typer.Option(metavar="FIELD", help="The property that holds the name.")] = "",
) -> None:
    """Build a database of places, with which to check geocoding claims."""
    from pytest_mailwoman.base.errors import InputError
    from pytest_mailwoman.base.text import format_columns
    from pytest_mailwoman.geocoding.gazetteer import is_gazetteer
    from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
    from pytest_mailwoman.geocoding.sources import FeatureDefaults, PlaceKind, read_gazetteer_source
    from pytest_mailwoman.report.directory import ensure_overwritable

    sources_by_kind: dict[PlaceKind, SourcePaths] = {"locality": sources, "region": regions, "postcode": postcodes}
    typed_sources = [(kind, source) for kind, paths in sources_by_kind.items() for source in paths or ()]
    if not typed_sources:
        raise InputError("no source was specified. Pass at least one SOURCE.")
    if any(Path(source).resolve() == output_path.resolve() for _, source in typed_sources):
        raise InputError("it is also a source, and would be lost. Pass another path to --out.", output_path)
    ensure_overwritable(output_path, is_gazetteer, "--out")
    entries = [
        entry
        for kind, source in typed_sources
        for entry in read_gazetteer_source(source, FeatureDefaults(kind, country, region, name_field))
    ]
    counts = build_gazetteer(entries, output_path)
    print(f"Wrote {output_path}")
    table = [[name.replace("_", " "), f"{count:,}"] for name, count in counts._asdict().items()]
    print(*format_columns(table, 1), sep="\n")


@app.command("oracle")
def run_oracle_command(
    model: ModelArgument,
    spec: SpecOption,
    claim: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A claim or held-out slice. By default, all.")
    ] = None,
    stage: Annotated[
        Literal["confirmation", "selection"], typer.Option(help="Which of the spec's collections to read.")
    ] = "confirmation",
    rows: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Write every missed row, with its stage.")
    ] = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Find the stage that causes each geocoding miss. It approves nothing."""
    from pytest_mailwoman.base import files
    from pytest_mailwoman.base.readers import encode_json_lines
    from pytest_mailwoman.geocoding.oracle import run_oracle
    from pytest_mailwoman.geocoding.terminal import format_oracle_traces, iter_miss_records
    from pytest_mailwoman.report.directory import build_header_matcher, ensure_overwritable

    if rows:
        ensure_overwritable(rows, build_header_matcher(r'\{"claim":[^\n]*"stage":'), "--rows")
    project = load_project_with_hooks(spec)
    traces = run_oracle(model, project, claim, build_predictor(no_cache), is_selection_run=stage == "selection")
    print(*format_oracle_traces(traces), sep="\n")
    if rows:
        files.write_atomic(rows, b"".join(encode_json_lines(iter_miss_records(traces))))
    if all(isinstance(trace, str) for trace in traces.values()):
        raise typer.Exit(EXIT_NOT_PASSED)
