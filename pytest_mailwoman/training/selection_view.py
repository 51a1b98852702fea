"""Render a checkpoint selection as terminal output, JSON and HTML."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_mailwoman.base import files
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.report.formatting import format_interval, format_percent, format_points, format_truncated_list
from pytest_mailwoman.training.elimination import strip_common_directories
from pytest_mailwoman.training.selection import (
    CheckpointMetrics,
    CheckpointSelection,
    ScoreDifference,
    compute_threshold_margin,
)

_MAX_CHECK_IDS_SHOWN = 3
_MIN_PASS_PROBABILITY = 0.5
_PLOT_WIDTH = 520


def format_selection(selection: CheckpointSelection, spec: str) -> Iterator[str]:
    yield escape_control_characters(format_selection_title(selection))
    yield ""
    yield from format_columns(build_ranking_table(selection), left_aligned_count=1)
    yield ""
    yield from map(escape_control_characters, format_selection_notes(selection))
    yield ""
    yield from map(escape_control_characters, format_selection_conclusion(selection))
    yield escape_control_characters(format_confirmation_command(selection, spec))


def format_selection_title(selection: CheckpointSelection) -> str:
    collection = selection.collection
    checkpoint_count = format_count(len(selection.ranking), "checkpoint")
    return f"{checkpoint_count} on the selection rows, {collection.name} {collection.version}"


def build_ranking_table(selection: CheckpointSelection) -> list[list[str]]:
    rows = [["checkpoint", "groups", "overall", "over baseline", "over winner", "worst requirement", "chance"]]
    for name, metrics in _get_named_ranking(selection):
        worst = metrics.worst_requirement
        rows.append(
            [
                name,
                f"{metrics.group_count:,}",
                "~" * metrics.is_estimate + format_percent(metrics.score),
                _format_difference(metrics.over_baseline),
                _format_difference(metrics.over_best) if metrics.over_best else "winner",
                f"{worst.id} {format_points(compute_threshold_margin(worst))}" if worst else "-",
                _format_pass_probability(metrics),
            ]
        )
    baseline = ["baseline", f"{selection.best.group_count:,}", format_percent(selection.baseline_score)]
    return [*rows, [*baseline, "", "", "", ""]]


def format_selection_notes(selection: CheckpointSelection) -> Iterator[str]:
    yield f"The baseline is {selection.baseline_name}."
    yield "The worst requirement has its margin beside it. The chance is that of passing confirmation."
    if not all(metrics.is_finalist for metrics in selection.ranking):
        yield "A checkpoint left the race once it could not win, and is compared on the groups that it read."
    if any(metrics.is_estimate for metrics in selection.ranking):
        yield "~ marks an estimate of the score that a trial would give."
    if selection.unevaluated_check_ids:
        unevaluated = format_truncated_list(selection.unevaluated_check_ids, _MAX_CHECK_IDS_SHOWN)
        yield f"Not judged here, and so no part of the chance: {unevaluated}."
        yield "--relations adds the relations, and a trial runs every check."
    yield from selection.notes


def format_selection_conclusion(selection: CheckpointSelection) -> Iterator[str]:
    """Yield the winner, the higher scorers that miss a requirement, the ties and the confirmation advice."""
    ranking = _get_named_ranking(selection)
    best_name, best = ranking[0]
    if best.missed_check_ids:
        missed = format_truncated_list(best.missed_check_ids, _MAX_CHECK_IDS_SHOWN)
        yield f"No checkpoint meets every requirement. {best_name} has the highest score, but misses {missed}."
    else:
        yield f"The winner is {best_name}. It meets every requirement that was judged."
        for name, metrics in ranking:
            if metrics.is_finalist and metrics.missed_check_ids and metrics.score > best.score:
                missed = format_truncated_list(metrics.missed_check_ids, _MAX_CHECK_IDS_SHOWN)
                yield f"{name} scores higher, but misses {missed}."
    if ties := [name for name, metrics in ranking if metrics.is_tied_with_best]:
        yield f"These cannot be told apart from it: {', '.join(ties)}."
    if best.missed_check_ids or (best.pass_probability is not None and best.pass_probability < _MIN_PASS_PROBABILITY):
        yield "Confirmation would probably not pass, and would still spend a look. Consider training further."
    if selection.pin_instructions:
        yield selection.pin_instructions
    look = f" as look {selection.look.number} at the deciding rows" if selection.look and selection.look.number else ""
    probability = "" if best.pass_probability is None else f", with a chance of {_format_pass_probability(best)}"
    yield f"A choice approves nothing. This puts it to the test{look}{probability}:"


def format_confirmation_command(selection: CheckpointSelection, spec: str) -> str:
    options = [f"--mw-candidate={selection.best.name}", f"--mw-spec={spec}", *selection.pytest_options]
    return shlex.join(["pytest", *options])


def serialize_selection(selection: CheckpointSelection, spec: str) -> dict[str, Any]:
    return {
        "winner": selection.best.name,
        "command": format_confirmation_command(selection, spec),
        "collection": {"name": selection.collection.name, "sha256": selection.collection.sha256},
        "baseline": {"name": selection.baseline_name, "score": selection.baseline_score},
        "checkpoints": [
            {
                "name": metrics.name,
                "sha256": metrics.sha256,
                "groups": metrics.group_count,
                "finalist": metrics.is_finalist,
                "score_is_estimate": metrics.is_estimate,
                "score": metrics.score,
                "over_baseline": metrics.over_baseline._asdict(),
                "over_winner": metrics.over_best._asdict() if metrics.over_best else None,
                "ties_with_winner": metrics.is_tied_with_best,
                "worst": {"id": worst.id, "margin": compute_threshold_margin(worst)}
                if (worst := metrics.worst_requirement)
                else None,
                "missed": metrics.missed_check_ids,
                "chance": metrics.pass_probability,
            }
            for metrics in selection.ranking
        ],
        "unjudged": selection.unevaluated_check_ids,
        "notes": selection.notes,
    }


def validate_plot_path(path: Path) -> None:
    """Raise `InputError` if `path` holds anything other than a page that this plugin generated."""
    from pytest_mailwoman.report.directory import ensure_overwritable, is_generated_page

    ensure_overwritable(path, is_generated_page, "--plot")


def write_selection_plot(path: Path, selection: CheckpointSelection, spec: str) -> None:
    from pytest_mailwoman.report.html import PlotAxis, render_template

    gains = [100 * bound for metrics in selection.ranking for bound in metrics.over_baseline]
    page = render_template(
        "training/selection.html",
        title=format_selection_title(selection),
        ranking=_get_named_ranking(selection),
        axis=PlotAxis(min(*gains, 0) - 0.2, max(*gains, 0) + 0.2, _PLOT_WIDTH),
        table=build_ranking_table(selection),
        notes=format_selection_notes(selection),
        conclusion=format_selection_conclusion(selection),
        command=format_confirmation_command(selection, spec),
    )
    files.write_atomic(path, page)


def _get_named_ranking(selection: CheckpointSelection) -> list[tuple[str, CheckpointMetrics]]:
    """Return the ranking as (display name, metrics) pairs."""
    names = strip_common_directories([metrics.name for metrics in selection.ranking])
    return list(zip(names, selection.ranking, strict=True))


def _format_difference(difference: ScoreDifference) -> str:
    return f"{format_points(difference.estimate)} {format_interval(difference.lower, difference.upper)}"


def _format_pass_probability(metrics: CheckpointMetrics) -> str:
    return "-" if metrics.pass_probability is None else f"{metrics.pass_probability:.0%}"
