"""`mw-eval smoke`, `mw-eval select` and `mw-eval runs`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pytest_mailwoman.cli.common import (
    EXIT_NOT_PASSED,
    NoCacheOption,
    SpecOption,
    build_predictor,
    load_project_with_hooks,
)

app = typer.Typer()


@app.command("smoke")
def run_smoke_command(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="The short run's train_log.csv.")],
    config: Annotated[Path | None, typer.Option(metavar="SMOKE.yaml", help="The short run's config.")] = None,
    full_config: Annotated[Path | None, typer.Option(metavar="FULL.yaml", help="The long run's config.")] = None,
    max_steps: Annotated[
        int | None,
        typer.Option(
            metavar="STEP", min=1, help="The step at which the short run was meant to end, if not its config's."
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page that plots loss against learning rate.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check the log of a short training run. Exit 0 only if it is safe to start the long one."""
    from pytest_mailwoman.training.smoke import evaluate_smoke

    result = evaluate_smoke(log, config, full_config, max_steps)
    if plot:
        from pytest_mailwoman.training.smoke_view import write_smoke_plot

        write_smoke_plot(plot, result)
    print(json.dumps(result.to_dict(), indent=2) if as_json else "\n".join([*result.format_lines(), result.headline]))
    if result.outcome != "pass":
        raise typer.Exit(EXIT_NOT_PASSED)


@app.command("select")
def run_select_command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="The checkpoints.", show_default=False)],
    spec: SpecOption,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Use this in place of the spec's baseline. Mailwoman's own specs need it."),
    ] = None,
    relations: Annotated[
        bool, typer.Option("--relations", help="Also check the spec's metamorphic relations, for the best checkpoints.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page that plots the ranking.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ranking as JSON.")] = False,
    no_cache: NoCacheOption = False,
) -> None:
    """Choose the best checkpoint on the spec's selection rows. It approves nothing."""
    from pytest_mailwoman.training.selection import select_checkpoint
    from pytest_mailwoman.training.selection_view import (
        format_selection,
        serialize_selection,
        validate_plot_path,
        write_selection_plot,
    )

    if plot:
        validate_plot_path(plot)
    project = load_project_with_hooks(spec)
    selection = select_checkpoint(project, models, baseline, build_predictor(no_cache), with_relations=relations)
    if as_json:
        print(json.dumps(serialize_selection(selection, spec), indent=2))
    else:
        print("\n".join(format_selection(selection, spec)))
    if plot:
        write_selection_plot(plot, selection, spec)


@app.command("runs")
def run_runs_command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="One for each seed.", show_default=False)],
    spec: SpecOption,
    verdict: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A verdict that is not in the history. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every row on which runs differ.")] = False,
    no_cache: NoCacheOption = False,
) -> None:
    """Show how consistent a training method is across seeds. It approves nothing."""
    from pytest_mailwoman.training.runs import compare_runs, format_run_comparison, serialize_run_comparison

    comparison = compare_runs(load_project_with_hooks(spec), models, verdict or (), build_predictor(no_cache))
    if as_json:
        print(json.dumps(serialize_run_comparison(comparison), indent=2))
    else:
        print("\n".join(format_run_comparison(comparison)))
