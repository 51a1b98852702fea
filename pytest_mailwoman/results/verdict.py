"""The schema of `verdict.json`, and the rule that decides the verdict."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.results.check import CheckResult

Decision = Literal["pass", "fail", "insufficient_evidence"]


class ModelIdentity(msgspec.Struct, frozen=True):
    name: str
    kind: str
    sha256: str
    """A hash of every file and setting that affects predictions. For a callable or a service, of its predictions."""
    files: dict[str, str]
    notes: tuple[str, ...]
    digests: dict[str, str] = {}
    """The hashes of its predictions on the holdout set, and of its outcomes on each deciding check."""


class SpecIdentity(msgspec.Struct, frozen=True):
    name: str
    version: str
    sha256: str
    path: str
    confidence: float | None


class CollectionIdentity(msgspec.Struct, frozen=True):
    name: str
    version: str
    sha256: str
    rows: int
    groups: int
    audited: bool
    seen_in_training: int
    """The number of rows that the audit excluded."""
    readers: int | None
    """The number of distinct candidates evaluated on the collection, including this one."""
    notes: tuple[str, ...]
    folder: str = ""
    """The collection's directory, if the spec does not name it."""


class SliceScore(msgspec.Struct, frozen=True):
    """Exact-match scores on one slice. The bounds are those of the candidate's score minus the baseline's."""

    id: str
    candidate: float
    baseline: float
    lower: float
    upper: float
    wins: int
    losses: int
    rows: int
    groups: int
    accepted: str | None
    """The spec's reason for accepting a loss here."""
    effective_groups: int | None = None

    @property
    def difference(self) -> float:
        return self.candidate - self.baseline

    @property
    def country(self) -> str | None:
        """The country code of a `country::` slice, or None for any other."""
        kind, _, name = self.id.partition("::")
        return name if kind == "country" else None

    @property
    def is_excluded(self) -> bool:
        """Whether the slice's rows are excluded from the holdout set."""
        return self.id.startswith("apart::")


class DroppedTag(msgspec.Struct, frozen=True):
    """A measured loss: a tag that the baseline emits and the candidate has largely stopped emitting."""

    id: str
    """`tag::TAG`, or `tag::TAG::COUNTRY` if the tag is not dropped overall."""
    candidate_rows: int
    baseline_rows: int
    """The number of rows on which each model emits the tag. For the baseline, not those whose labels refute it."""
    accepted: str | None
    """The spec's reason for accepting the loss."""


class EarlierLook(msgspec.Struct, frozen=True):
    candidate: str
    """The start of the candidate's hash."""
    spec: str
    """The spec's name and version, or else what made the look."""
    approved: bool | None
    """None if it is not recorded."""


class Look(msgspec.Struct, frozen=True):
    """A run's position in the sequence of looks at the holdout set."""

    number: int
    """One-based. It is 0 if the candidate is the configured baseline, whose evaluation is not a look."""
    level: float
    """The one-sided alpha of each lower bound."""
    groups: int
    unread_groups: int
    """The number of holdout groups that no earlier look used."""
    candidates: int
    """The number of distinct candidates evaluated on these groups, up to and including this one."""
    loosened: tuple[str, ...] = ()
    """What changed in the spec, the rows or the baseline since `misses`."""
    counted: tuple[EarlierLook, ...] = ()
    """The earlier looks that `number` counts, oldest first."""
    misses: tuple[EarlierLook, ...] = ()
    """The misses under other versions: those since the spec's last approval, and all of this candidate's."""
    approved_candidates: tuple[str, ...] = ()
    """The other candidates that were already approved against this baseline."""
    penalized_groups: int = 0
    """The number of groups that count as the candidate's errors, since they were exported or found by an audit."""


class RunMetadata(msgspec.Struct, frozen=True):
    """The fields that may differ between two runs with the same verdict."""

    finished: str
    inferred: int
    from_store: int
    reference: bool
    runtime: dict[str, str]
    notes: tuple[str, ...]


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    verdict: Decision
    approved: bool
    trial: bool
    limits: tuple[str, ...]
    """The approval blockers: reasons why this run cannot pass, regardless of its checks."""
    identical: bool
    """Whether the two models have the same hash, or the same prediction on every row."""
    candidate: ModelIdentity
    baseline: ModelIdentity
    spec: SpecIdentity
    collection: CollectionIdentity
    checks: tuple[CheckResult, ...]
    scores: tuple[SliceScore, ...]
    run: RunMetadata
    files: dict[str, str] | None = None
    """The hashes of the run's other dependencies. Release 0.1.0 wrote none."""
    look: Look | None = None
    """None if the run did not read the holdout set."""
    dropped_tags: tuple[DroppedTag, ...] = ()

    @property
    def losses(self) -> list[SliceScore]:
        """The slices on which the candidate scored lower, worst first."""
        scores = [score for score in self.scores if score.difference < 0 and not score.is_excluded]
        return sorted(scores, key=lambda score: score.difference)

    def to_json(self) -> bytes:
        """Serialize as indented JSON, with the `checksum` that `parse_verdict` validates."""
        content = msgspec.json.decode(msgspec.json.encode(self))
        return msgspec.json.format(msgspec.json.encode(content | {"checksum": files.hash_mapping(content)})) + b"\n"


def decide_verdict(checks: Sequence[CheckResult], blockers: Sequence[str]) -> Decision:
    """Fail if a decisive check fails. Pass if all of them pass, one is a requirement, and there are no `blockers`."""
    outcomes = {check.outcome for check in checks if check.decides}
    if "fail" in outcomes:
        return "fail"
    has_requirement = any(check.role == "requirement" for check in checks)
    return "pass" if outcomes == {"pass"} and has_requirement and not blockers else "insufficient_evidence"


def redact_check_id(check_id: str) -> str:
    """Replace an id by its hash if it could contain an address, as that of a user-defined check may."""
    return check_id if re.fullmatch(r"[\w:.+-]+", check_id) else f"check::{files.hash_bytes(check_id.encode())[:12]}"


def parse_verdict(text: str, path: Path) -> Verdict:
    """Parse `text`, and reject a corrupted or edited verdict. The checksum is not a signature, and can be forged."""
    try:
        content = msgspec.json.decode(text, type=dict[str, Any])
        checksum = content.pop("checksum", None)
        verdict = msgspec.convert(content, Verdict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not a verdict that this release can read ({error}). Run the gate again.", path) from None
    if checksum != files.hash_mapping(content):
        raise EditedVerdictError("the verdict was changed after it was written. Run the gate again.", path)
    return verdict


class EditedVerdictError(InputError):
    pass
