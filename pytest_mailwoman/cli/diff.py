"""`mw-eval diff`."""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.cli.common import EncodingOption, NoCacheOption, build_predictor

app = typer.Typer()


@app.command("diff")
def run_diff_command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The model in use, of any kind.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The model that would replace it.")],
    addresses: Annotated[
        Path, typer.Argument(metavar="ADDRESSES", help="CSV, TSV, .xlsx, JSON Lines, or one a line in .txt.")
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The address column. Repeat it to join several with commas."),
    ] = None,
    encoding: EncodingOption = None,
    marked_spreadsheet: Annotated[
        Path | None, typer.Option("--marked", metavar="SHEET", help="Estimate the gain from this marked sheet.")
    ] = None,
    random_sample: Annotated[
        bool, typer.Option("--random-sample", help="State that you drew the marked rows at random.")
    ] = False,
    whole_streets: Annotated[
        bool, typer.Option("--whole-streets", help="Ignore how a street is split into its parts.")
    ] = False,
    input_mode: Annotated[
        Literal["fragmented", "formatted"], typer.Option(help="The mode that your application uses.")
    ] = "fragmented",
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The folder for the page and the sheet.")
    ] = Path("mw-diff"),
    no_cache: NoCacheOption = False,
) -> None:
    """Show what an upgrade changes on your own addresses. They need no labels."""
    from pytest_mailwoman.base.concurrency import parallel_map
    from pytest_mailwoman.diff.comparison import diff_predictions, estimate_upgrade_gain
    from pytest_mailwoman.diff.report import DiffReport
    from pytest_mailwoman.diff.traffic import read_traffic
    from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings, align_decoder_versions
    from pytest_mailwoman.parsers.models import estimate_recorded_row_count, open_model

    if random_sample and not marked_spreadsheet:
        raise InputError("--random-sample describes an annotated spreadsheet. Add --marked SHEET.")
    if addresses.is_dir() or Path(old).suffix.lower() in (".csv", ".tsv", ".txt"):
        raise InputError("the ADDRESSES file must be the last argument. Write `mw-eval diff OLD NEW ADDRESSES`.")
    bundle_options = BundleOptions(InferenceSettings(input_mode=input_mode))
    recorded_row_counts = {name: count for name in (old, new) if (count := estimate_recorded_row_count(name, Path()))}
    loaders: list[Callable[[], Any]] = [partial(read_traffic, addresses, column or (), encoding)]
    loaders += [partial(open_model, name, bundle_options=bundle_options) for name in recorded_row_counts]
    traffic, *models = parallel_map(operator.call, loaders, row_count=max(recorded_row_counts.values(), default=0))
    recorded = dict(zip(recorded_row_counts, models, strict=True))
    old_model = recorded.get(old) or open_model(old, bundle_options=bundle_options)
    new_model = recorded.get(new) or open_model(new, bundle_options=bundle_options, baseline=old_model)
    old_model, new_model = align_decoder_versions(old_model, new_model)
    comparison = diff_predictions(traffic, old_model, new_model, build_predictor(no_cache), folded=whole_streets)
    upgrade = None
    if marked_spreadsheet:
        upgrade = estimate_upgrade_gain(comparison, marked_spreadsheet, random_sample=random_sample)
    report = DiffReport(comparison, upgrade, output_directory)
    report.write_files()
    print(*report.format_lines(), sep="\n")
