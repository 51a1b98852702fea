"""Format the output of `mw-eval plan` and `mw-eval collection coverage`."""

from collections.abc import Iterator
from heapq import nlargest
from operator import itemgetter

from pytest_mailwoman.base.text import format_columns, format_count
from pytest_mailwoman.collection.rows import count_rows_and_groups
from pytest_mailwoman.gate.power_analysis import Discordance, PowerEstimate
from pytest_mailwoman.planning.feasibility import (
    DEFAULT_MINIMUM,
    CountryCoverage,
    PreflightResult,
    RequirementFeasibility,
)
from pytest_mailwoman.report.formatting import format_percent, format_points, format_truncated_list
from pytest_mailwoman.stats.power import DEFAULT_DISCORDANCE_RATE, TARGET_POWER

_MAX_HINTS = 3
_MAX_SOURCES_SHOWN = 3


def format_requirements(
    requirements: list[RequirementFeasibility], preflight: PreflightResult, power: PowerEstimate | None
) -> list[str]:
    """Format the requirements table, the next look and the dry run. `power` adds a `chance` column."""
    header = ["requirement", "groups", "threshold", "best bound", "true score needed", "with twice the groups"]
    table = [[*header, "baseline", "chance"]]
    look, dry_run = preflight.look, preflight.dry_run
    subject = preflight.candidate.name if preflight.candidate else "A new candidate"
    power_by_check = power.power_by_check if power else {}
    for requirement in requirements:
        format_value = format_points if requirement.is_difference else format_percent
        required_scores = requirement.required_score, requirement.required_score_if_doubled
        cells = map(format_value, (requirement.threshold, requirement.best_lower_bound, *required_scores))
        rate = dry_run.get_rate(requirement.id) if dry_run and not requirement.is_difference else None
        power_cell = f"{power_by_check[requirement.id]:.0%}" if requirement.id in power_by_check else "-"
        table.append([requirement.id, f"{requirement.group_count:,}", *cells, format_percent(rate), power_cell])
    return [
        *format_columns(table if power else [row[:-1] for row in table], left_aligned_count=1),
        "",
        f"A needed score passes its own requirement about {TARGET_POWER:.0%} of the time, if "
        f"{DEFAULT_DISCORDANCE_RATE:.0%} of groups change between equally good models.",
        f"{subject} would be look {look.number}, judged at level {look.level:.3g}; "
        f"{look.unread_groups:,} of {format_count(look.groups, 'deciding group')} are unread.",
        *_format_dry_run(preflight),
        "",
    ]


def _format_dry_run(preflight: PreflightResult) -> Iterator[str]:
    if (dry_run := preflight.dry_run) is None:
        if preflight.dry_run_error:
            yield f"The baseline was not measured: {preflight.dry_run_error}"
        return
    yield f"The baseline's scores are from {dry_run.evaluation.collection.name}."
    for result in dry_run.find_missed_minimums():
        scores = f"{format_percent(result.estimate)} against {format_percent(result.threshold)}"
        yield f"The baseline itself would miss {result.id}: it scores {scores}."
    for outlier in dry_run.find_outlier_sources():
        yield (
            f"In {outlier.country} the baseline scores {format_percent(outlier.rate)} on the source "
            f"{outlier.source} and {format_percent(outlier.other_sources_rate)} on the rest. A labelling "
            "convention is the likely cause: read its rows."
        )


def format_power_estimate(power: PowerEstimate, gain: float, discordance: Discordance) -> list[str]:
    candidate = discordance.measured_candidate
    basis = f"as in the trial of {candidate}" if candidate else "which is assumed until you run a trial"
    scope = f"{len(power.power_by_check)} of the requirements" if power.unmeasured_check_ids else "all requirements"
    lines = [
        f"A model that is truly {gain:+g} pt passes {scope} together with a chance of {power.joint_power:.0%}.",
        f"That is if it loses or wins {discordance.rate:.1%} of the groups, {basis}.",
    ]
    if power.unmeasured_check_ids:
        check_ids = format_truncated_list(power.unmeasured_check_ids, _MAX_HINTS)
        lines.append(f"Left out, for want of the baseline's score: {check_ids}.")
    if power.power_by_check and (lowest_power := power.power_by_check[power.bottleneck]) < 1:
        lines.append(f"The bottleneck is {power.bottleneck}, which alone passes {lowest_power:.0%} of the time.")
    if power.additional_groups is None:
        lines.append(
            f"More groups would not bring it to {TARGET_POWER:.0%}: the model is below a threshold, or too near it."
        )
    elif power.additional_groups:
        counts = ", ".join(f"{groups:,} in {country}" for country, groups in power.additional_groups.items())
        lines.append(f"About this many more groups would bring it to {TARGET_POWER:.0%}: {counts}.")
    return lines


def format_conclusion(blockers: list[str], power: PowerEstimate | None) -> list[str]:
    if blockers:
        return [*blockers, f"CANNOT PASS: {format_count(len(blockers), 'obstacle')}, whatever the model."]
    if power:
        qualifier = "at most " if power.unmeasured_check_ids else ""
        return [f"CAN PASS: with a chance of {qualifier}{power.joint_power:.0%} for that model."]
    return ["CAN PASS: a good enough model would meet every requirement. `--gain POINTS` gives its chance."]


def format_sample_size_hints(requirements: list[RequirementFeasibility]) -> list[str]:
    """List the requirements whose required score falls most if their groups are doubled."""
    reductions = []
    for requirement in requirements:
        if requirement.required_score_if_doubled is not None:
            required_score = 1 if requirement.required_score is None else requirement.required_score
            if (reduction := required_score - requirement.required_score_if_doubled) > 0:
                reductions.append((reduction, requirement))
    hints = [
        f"  {requirement.id}: {requirement.group_count:,} more would lower the needed score by {reduction * 100:.2f} pt"
        + (f"; start with {requirement.smallest_country}" if requirement.smallest_country else "")
        for reduction, requirement in nlargest(_MAX_HINTS, reductions, key=itemgetter(0))
    ]
    return ["More groups would help most in:", *hints] if hints else []


def format_coverage(coverage: list[CountryCoverage]) -> list[str]:
    header = ["country", "role", "evidence", "sources", "rows", "groups", "left out", "best bound"]
    lines = format_columns([header, *map(_format_coverage_cells, coverage)], left_aligned_count=4)
    insufficient = []
    for entry in coverage:
        if entry.row_slice.exclusion_blocker:
            lines.append(f"{entry.country}: {entry.row_slice.exclusion_blocker}")
        elif entry.is_insufficient:
            insufficient.append(entry.country)
    if insufficient:
        lines += [
            "",
            f"Insufficient evidence: {', '.join(insufficient)}. Even a perfect model could not show the minimum "
            f"(or {DEFAULT_MINIMUM:.0%}, where the spec sets none).",
        ]
    return lines


def _format_coverage_cells(entry: CountryCoverage) -> list[str]:
    sources = sorted({row.source or "(none)" for row in entry.row_slice.rows})
    size = count_rows_and_groups(entry.row_slice.rows)
    return [
        entry.country,
        entry.role,
        "INSUFFICIENT" if entry.is_insufficient else "enough",
        format_truncated_list(sources, _MAX_SOURCES_SHOWN) or "-",
        *(f"{number:,}" for number in (size.rows, size.groups, sum(entry.row_slice.excluded_counts.values()))),
        format_percent(entry.best_lower_bound),
    ]
