"""The run and model objects that the API and the fixtures give to user code."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsIndex, overload

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.labels import validate_address_text
from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, ParserInput
from pytest_mailwoman.report.formatting import format_headline, list_notes_and_warnings
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import ScoredRow, StoredParse
from pytest_mailwoman.results.verdict import Decision, Verdict


class CheckResults(tuple[CheckResult, ...]):
    """The results in the order of the plan. A check's id works as an index too."""

    @overload
    def __getitem__(self, key: str | SupportsIndex) -> CheckResult: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[CheckResult, ...]: ...
    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        by_id = {check.id: check for check in self}
        if key not in by_id:
            raise KeyError(f"the run has no check {key}. {format_suggestion(key, by_id)}")
        return by_id[key]

    def __contains__(self, item: object) -> bool:
        return any(item in (check, check.id) for check in self)


class Run:
    """A finished run of the gate. `evaluate`, `load_run` and the fixture `mw_run` give one.

    Attributes:
        verdict: `pass`, `fail` or `insufficient_evidence`.
        approved: True only for a pass that was no trial. It speaks of the time of the run: before you
            publish, ask `mw-eval verify` whether it still stands.
        checks: Each check's `CheckResult`, in order. `checks["country::US"]` finds one by its id.
        qualifiers: All that a reader must know beside the verdict, such as rows that were set apart.

    Example:
        >>> from pytest_mailwoman.api import load_run
        >>> run = load_run("mw-report")
        >>> run.checks["overall::improvement"].outcome
        'pass'
    """

    def __init__(self, verdict: Verdict, rows: Callable[[], Iterable[ScoredRow]]):
        self.verdict: Decision = verdict.verdict
        self.approved: bool = verdict.approved
        self.checks = CheckResults(verdict.checks)
        self.qualifiers: list[str] = list_notes_and_warnings(verdict)
        self._headline, self._rows = format_headline(verdict), rows

    def __repr__(self) -> str:
        return f"<Run {self._headline}>"

    def rows(self) -> list[dict[str, Any]]:
        """Return every row that was scored for exact parse, as `pandas.DataFrame` takes them.

        Returns:
            A plain dict for each row: its `id`, `raw`, `country`, `group`, `source` and `tasks`; whether it
            `decides`; its `labels` and the `candidate`'s and `baseline`'s parses, each from tag to value, or
            to a list of values where a tag occurs twice; and `candidate_exact` and `baseline_exact`.

        Example:
            >>> from pytest_mailwoman.api import load_run
            >>> rows = load_run("mw-report").rows()
            >>> lost = [row for row in rows if row["baseline_exact"] and not row["candidate_exact"]]
            >>> lost[0]["candidate"] != lost[0]["labels"]
            True
        """
        return [
            {
                "id": row.id,
                "raw": row.raw,
                "country": row.country,
                "group": row.group,
                "source": row.source,
                "tasks": list(row.tasks),
                "decides": row.decides,
                "labels": _get_component_values(row.raw, row.labels),
                "candidate": _get_component_values(row.raw, row.candidate_parse or row.labels),
                "baseline": _get_component_values(row.raw, row.baseline_parse or row.labels),
                "candidate_exact": row.candidate,
                "baseline_exact": row.baseline,
            }
            for row in self._rows()
        ]


class ParsedAddress(NamedTuple):
    """One model's parse of one address.

    Attributes:
        components: From each tag to its leftmost value.
        spans: Every `(tag, start, end)`, in the order of the text. Offsets count code points.
    """

    components: dict[str, str]
    spans: tuple[Span, ...]


class LoadedModel:
    """A model of any kind. `load_model` and the fixtures `mw_candidate` and `mw_baseline` give one.

    Attributes:
        name: The model as it was named, without any credentials.
    """

    def __init__(self, model: Model, predictor: Predictor):
        self.name: str = model.name
        self._model, self._predictor = model, predictor

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name}>"

    def parse(self, text: str, country: str | None = None) -> ParsedAddress:
        """Parse one address, just as the gate would.

        Args:
            text: The address.
            country: Its two-letter code, which picks the spec's overlay for that country if there is one.

        Returns:
            The `components` and the `spans`.

        Raises:
            InputError: The text or the country is not valid, or the model returned no prediction.

        Example:
            >>> from pytest_mailwoman.api import load_model
            >>> load_model("examples/models/newer").parse("Lindenweg 4, 24103 Kiel", "DE").spans[0]
            Span(tag='street', start=0, end=9)
        """
        if not isinstance(text, str):
            raise InputError(f"the address must be text, not {text!r:.60}.")
        try:
            valid_text = validate_address_text(text)
            country = parse_country_code(country) if country and isinstance(country, str) else ""  # pandas gives NaN
        except ValueError as error:
            raise InputError(str(error)) from None
        (parse,) = self._predictor.predict(self._model, [ParserInput(valid_text, country)])
        return ParsedAddress(parse.components(text), parse.spans)


def _get_component_values(text: str, parse: StoredParse | None) -> dict[str, str | list[str]] | None:
    return parse.to_parse().all_values(text) if parse else None
