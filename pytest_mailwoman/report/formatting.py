"""Format metrics, check outcomes and verdict notes identically for every report."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import EarlierLook, Look, SliceScore, Verdict

_MAX_ITEMS_SHOWN = 6


def format_percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.2%}"


def format_points(difference: float | None) -> str:
    """Format a difference of rates in signed percentage points, or None as "-"."""
    return "-" if difference is None else f"{difference * 100:+.2f} pt"


def format_interval(lower: float | None, upper: float | None, *, is_difference: bool = True) -> str:
    format_value = format_points if is_difference else format_percent
    if lower is None:
        return "-"
    return f"[{format_value(lower).removesuffix(' pt')}, {format_value(upper).removesuffix(' pt')}]"


def format_effective_size(effective_groups: int | None) -> str:
    """Format the suffix of an interval that was widened for towns, or "" if `effective_groups` is None."""
    return f" on {format_count(effective_groups, 'effective group')}" if effective_groups else ""


def format_group_count(check: CheckResult, unit: str = "") -> str:
    """Format the check's group count, with its effective count if the outcomes are correlated within towns."""
    if not check.groups:
        return "-"
    count = format_count(check.groups, unit) if unit else f"{check.groups:,}"
    return f"{count} ({check.effective_groups:,} effective)" if check.effective_groups else count


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def format_truncated_list(names: Sequence[str], max_count: int, separator: str = ", ") -> str:
    text = separator.join(names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def format_exclusions(counts_by_reason: Mapping[str, int]) -> str:
    return ", ".join(f"{row_count:,} ({reason})" for reason, row_count in counts_by_reason.items()) or "-"


def format_outcome_label(check: CheckResult) -> str:
    """Return the outcome in upper case. A non-decisive check may be UNCHECKED or, without a threshold, MEASURED."""
    if check.outcome == "insufficient_evidence":
        return "INSUFFICIENT" if check.decides else "UNCHECKED"
    is_measurement = check.outcome == "pass" and not check.decides and check.estimate is not None
    return "MEASURED" if is_measurement and check.threshold is None else check.outcome.upper()


def format_check_name(check: CheckResult) -> str:
    """Return the check's id, with "(a gain)" if a loss limit measured a gain, so that the sign is not misread."""
    is_loss_limit = check.is_difference and ((check.threshold or 0) < 0 or check.id.startswith("loss::"))
    return f"{check.id} (a gain)" if is_loss_limit and (check.estimate or 0) > 0 else check.id


def format_check_metrics(check: CheckResult) -> tuple[str, str, str]:
    """Format the estimate, the interval and the threshold. The adjusted interval is appended if it differs."""
    format_value = format_points if check.is_difference else format_percent
    interval = format_interval(*check.plain or (check.lower, check.upper), is_difference=check.is_difference)
    adjusted = format_interval(check.lower, check.upper, is_difference=check.is_difference)
    lower_differs = check.plain and check.lower != check.plain[0]
    if adjusted != interval and (lower_differs or check.outcome != "pass"):  # a pass ignores the upper bound
        interval += f" deciding {adjusted}"
    return format_value(check.estimate), interval, format_value(check.threshold)


def format_check_cells(check: CheckResult) -> list[str]:
    """Format the table cells for the outcome, name, estimate, interval, threshold and baseline score."""
    metrics = format_check_metrics(check)
    return [format_outcome_label(check), format_check_name(check), *metrics, format_percent(check.baseline)]


def format_check_summary(check: CheckResult) -> str:
    """Format a check's result as one line."""
    text = f"{format_outcome_label(check)} {format_check_name(check)}"
    if check.estimate is not None:
        estimate, interval, threshold = format_check_metrics(check)
        parts = [f"{estimate} {interval}".removesuffix(" -")]
        if check.threshold is not None:
            parts.append(f"needs {threshold}")
        if check.baseline is not None:
            parts.append(f"baseline {format_percent(check.baseline)}")
        parts.append(format_count(check.rows, "row"))
        if check.groups:
            parts.append(format_group_count(check, "group"))
        text += f": {', '.join(parts)}"
    return escape_control_characters(f"{text}. {check.reason}".strip())


def format_score_change(score: SliceScore) -> str:
    """Format a measured loss or gain as one line, without its id."""
    return (
        f"{format_points(score.difference)} {format_interval(score.lower, score.upper)}"
        f"{format_effective_size(score.effective_groups)}, "
        f"{format_percent(score.baseline)} to {format_percent(score.candidate)}, "
        f"{score.losses:,} lost and {score.wins:,} won of {format_count(score.rows, 'row')}"
    )


def format_selector(select: object) -> str:
    """Format the value of a `select:` as one line of YAML, which a spec and `--mw-focus` accept."""
    if isinstance(select, Mapping):
        return "{" + ", ".join(f"{key}: {format_selector(value)}" for key, value in select.items()) + "}"
    if isinstance(select, list):
        return format_selector(select[0]) if len(select) == 1 else f"[{', '.join(map(format_selector, select))}]"
    text = str(select)
    is_unquoted = re.fullmatch(r"\w([\w ]*\w)?", text) and text.lower() != "null"
    return text if is_unquoted else escape_control_characters(json.dumps(text, ensure_ascii=False))


def format_decision(verdict: Verdict) -> str:
    """Return the verdict in upper case, or MEASURED if no check is decisive."""
    is_focused = not any(check.decides for check in verdict.checks)
    return "MEASURED" if is_focused else verdict.verdict.replace("_", " ").upper()


def format_headline(verdict: Verdict) -> str:
    """Format the decision, the approval status and the outcome counts as one line."""
    outcomes = [check.outcome for check in verdict.checks if check.decides]
    counts = [f"{outcomes.count('pass')} of {len(outcomes)} deciding checks passed"] if outcomes else []
    for outcome, word in (("fail", "failed"), ("insufficient_evidence", "insufficient")):
        if outcome in outcomes:
            counts.append(f"{outcomes.count(outcome)} {word}")
    counts.append(format_count(sum(check.outcome == "finding" for check in verdict.checks), "finding"))
    counts.append(f"{len(verdict.losses)} {'loss' if len(verdict.losses) == 1 else 'losses'} by country or task")
    counts += [format_count(len(verdict.dropped_tags), "dropped tag")] if verdict.dropped_tags else []
    approval = "approved" if verdict.approved else "a trial, not approved" if verdict.trial else "not approved"
    return f"{format_decision(verdict)}: {approval} ({', '.join(counts)})"


def list_alerts(verdict: Verdict) -> list[str]:
    """Return the checks' distinct alerts, such as presets that disagree with the aggregate."""
    alerts = (check.alert for check in verdict.checks)
    return [escape_control_characters(alert) for alert in dict.fromkeys(alerts) if alert]


def list_notes_and_warnings(verdict: Verdict) -> list[str]:
    """Return the notes and then the warnings, most severe last. Every report shows all of them with the headline."""
    return [*list_verdict_notes(verdict), *list_verdict_warnings(verdict)]


def list_verdict_notes(verdict: Verdict) -> list[str]:
    """Return the notes, which describe the evidence and do not argue against a release."""
    collection, notes = verdict.collection, []
    if look := verdict.look:
        unused_text = f"{look.unread_groups:,} of {format_count(look.groups, 'deciding group')} were unread"
        if look.number:
            notes.append(f"Look {look.number} at the deciding rows, judged at level {look.level:.3g}; {unused_text}.")
            notes += [f"Earlier looks that count: {_format_earlier_looks(look.counted)}."] if look.counted else []
        else:
            notes.append(f"The baseline against itself is no look at the deciding rows; {unused_text}.")
    if collection.rows and not collection.audited:
        notes.append("The rows are unaudited: any of them may have been seen in training.")
    notes += [f"Collection: {note}." for note in collection.notes]
    for note in dict.fromkeys((*verdict.candidate.notes, *verdict.baseline.notes)):
        role = "Candidate" if note in verdict.candidate.notes else "Baseline"
        is_shared = role == "Candidate" and note in verdict.baseline.notes
        notes.append(f"{'Both models' if is_shared else role}: {note.rstrip('.')}.")
    notes += [f"Run: {note.rstrip('.')}." for note in verdict.run.notes]
    return list(map(escape_control_characters, notes))


def _format_earlier_looks(looks: Sequence[EarlierLook]) -> str:
    """Format the latest of `looks` first, each as its candidate's hash, its spec and its outcome."""
    outcomes = {True: ", approved", False: ", not approved", None: ""}
    descriptions = [f"{look.candidate[:12]} ({look.spec}{outcomes[look.approved]})" for look in reversed(looks)]
    return format_truncated_list(descriptions, _MAX_ITEMS_SHOWN)


def _iter_look_warnings(look: Look) -> Iterator[str]:
    """Describe the earlier misses and approvals, and the rows that count as errors because of an earlier look."""
    if look.misses:
        yield f"Earlier misses under another version of the spec: {_format_earlier_looks(look.misses)}."
    if look.loosened:
        yield f"Changed after a miss: {format_truncated_list(look.loosened, _MAX_ITEMS_SHOWN, separator='; ')}."
    if candidates := [candidate[:12] for candidate in reversed(look.approved_candidates)]:
        yield (
            f"Another candidate was already approved against this baseline: "
            f"{format_truncated_list(candidates, _MAX_ITEMS_SHOWN)}. If it was published, make it the `baseline`."
        )
    if look.penalized_groups:
        yield (
            f"Every requirement counts {format_count(look.penalized_groups, 'group')} as the candidate's errors: a "
            "look read them, and they were then exported or found in the training corpus. Replace them with new rows."
        )


def list_verdict_warnings(verdict: Verdict) -> list[str]:
    """Return the warnings, which argue against a release or block it."""
    warnings = list(_iter_look_warnings(verdict.look)) if verdict.look else []
    if ids := [loss.id + ("" if loss.accepted is None else " (accepted)") for loss in verdict.dropped_tags]:
        warnings.append(f"The candidate has largely stopped emitting {format_truncated_list(ids, _MAX_ITEMS_SHOWN)}.")
    if verdict.identical:
        warnings.append("The candidate and the baseline are identical: they parse every row alike.")
    return [*list_alerts(verdict), *map(escape_control_characters, (*warnings, *verdict.limits))]
