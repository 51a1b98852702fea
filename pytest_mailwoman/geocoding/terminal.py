"""Format geocoding results for the terminal: the lines below each check, and the output of `mw-eval oracle`."""

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict

from pytest_mailwoman.base.readers import Record
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.geocoding.details import (
    ClaimMetricsDetails,
    CoordinateRelationDetails,
    OracleDetails,
    PresetDetails,
    PresetResult,
)
from pytest_mailwoman.geocoding.grading import METRIC_LABELS, format_km
from pytest_mailwoman.geocoding.oracle import STAGE_DESCRIPTIONS, OracleArm, OracleTrace
from pytest_mailwoman.report.formatting import format_percent, format_points
from pytest_mailwoman.results.check import CheckResult

_MAX_MISSES_SHOWN_PER_STAGE = 5
_MAX_MISSES_SHOWN = 3
_MAX_PRESETS_SHOWN = 10


def format_geocoding_details(result: CheckResult) -> Iterator[str]:
    if claim := result.details_as(ClaimMetricsDetails):
        yield from _format_claim(claim)
    elif presets := result.details_as(PresetDetails):
        shown = presets.presets[:_MAX_PRESETS_SHOWN]
        yield from (_format_preset(preset) for preset in shown if preset.candidate[0] != "met")
    elif (relation := result.details_as(CoordinateRelationDetails)) and result.outcome != "pass":
        for example in relation.worst:
            effect = "one or both have no answer" if example.km is None else f"moves {format_km(example.km)} km"
            yield f"{example.raw!r} as {example.text!r}: {effect}"
    elif details := result.details_as(OracleDetails):
        stages = ", ".join(f"{stage} {count:,}" for stage, count in details.oracle.stages.items())
        yield f"Misses by stage, each an upper bound on what mending it would gain: {stages}."


def _format_claim(claim: ClaimMetricsDetails) -> Iterator[str]:
    labels = {"within": f"within {claim.within_km:g} km", **METRIC_LABELS}
    rows = [
        [label, str(getattr(claim.candidate, metric)), str(getattr(claim.baseline, metric, "-"))]
        for metric, label in labels.items()
    ]
    yield from format_columns([["", "candidate", "baseline"], *rows], left_aligned_count=1)
    for miss in claim.map.misses[:_MAX_MISSES_SHOWN] if claim.map else ():
        if miss.answer is None:
            yield f"no answer: {format_count(miss.rows, 'row')}, such as {miss.raw!r}"
        else:
            yield f"{format_km(miss.km)} km off: {miss.raw!r} went to {miss.place}"
    yield from claim.notes


def _format_preset(preset: PresetResult) -> str:
    (outcome, description), (_, baseline_description) = preset.candidate, preset.baseline
    line = f"{outcome} {preset.raw!r}: {description}"
    return line if baseline_description == description else f"{line} (baseline: {baseline_description})"


def format_oracle_traces(traces: Mapping[str, OracleTrace | str]) -> Iterator[str]:
    """Yield the lines of `mw-eval oracle`. A string in `traces` is the reason that a claim has no trace."""
    for name, trace in traces.items():
        lines = [f"{name}: {trace}"] if isinstance(trace, str) else _format_trace(name, trace)
        yield from map(escape_control_characters, lines)
        yield ""
    yield "An oracle knows the answers, and an ablation starves the model. Neither can approve a release."


def iter_miss_records(traces: Mapping[str, OracleTrace | str]) -> Iterator[Record]:
    for name, trace in traces.items():
        if isinstance(trace, OracleTrace):
            yield from ({"claim": name, **asdict(miss)} for miss in trace.faults)


def format_arm_cells(arm: OracleArm, trace: OracleTrace) -> list[str]:
    """Return the arm's name, its hit rate, and the difference from the current hit rate."""
    current = trace.substitutions[0]
    change = "" if arm is current else format_points((arm.within - current.within) / trace.rows)
    return [arm.name, format_percent(arm.within / trace.rows), change]


def _format_trace(name: str, trace: OracleTrace) -> Iterator[str]:
    within_label = f"within {trace.within_km:g} km"
    yield f"{name}: {format_count(trace.rows, 'row')}"
    current, *others = (format_arm_cells(arm, trace) for arm in trace.substitutions)
    table = [["substitution", within_label, "gain", ""], [*current, ""], *([*row, "upper bound"] for row in others)]
    yield from ("", *format_columns(table, left_aligned_count=1), "")
    yield "Misses by stage, each an upper bound on what mending it gains:"
    for stage, count in trace.stages.items():
        yield f"{stage}: {format_count(count, 'row')} ({STAGE_DESCRIPTIONS[stage]})" if count else f"{stage}: 0 rows"
        for miss in [miss for miss in trace.faults if miss.stage == stage][:_MAX_MISSES_SHOWN_PER_STAGE]:
            suffix = "" if miss.km is None else f", {format_km(miss.km)} km off"
            yield f"  {miss.raw!r}: {miss.answer}{suffix}"
    yield ""
    if trace.ablations:
        ablations = [[*format_arm_cells(arm, trace), f"{arm.changed:,}"] for arm in trace.ablations]
        header = ["channel off", within_label, "change", "parses changed"]
        yield from format_columns([header, *ablations], left_aligned_count=1)
    else:
        yield "The model is not a Mailwoman bundle, so it takes no hints and has no channel to switch off."
