"""Detect a model whose street convention differs from that of the labels, which makes a comparison unfair."""

from collections.abc import Iterator

from pytest_mailwoman.address.spans import STREET_TAGS, Parse
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.evaluation.context import Evaluation

_MIN_SPLIT_ROWS = 5
"""With fewer rows, a parser that never splits a street may just be wrong, and the wins prove nothing."""
_STREET_AFFIX_TAGS = STREET_TAGS - {"street"}


def iter_street_convention_blockers(evaluation: Evaluation) -> Iterator[str]:
    """Yield a blocker for each model that finds streets but never splits one, although the labels do.

    Such a parser (libpostal, for one) is wrong on every split row, so any model beats it. A bundle is
    exempt, since it can always emit the affix tags.
    """
    outcomes = evaluation.outcomes
    split_count = sum(row.decides and not row.folded and _has_split_street(row.gold) for row in outcomes.rows)
    parses_by_model = {evaluation.baseline: outcomes.baseline, evaluation.candidate: outcomes.candidate}
    for model, parses in parses_by_model.items():
        if split_count < _MIN_SPLIT_ROWS or model.kind == "bundle" or any(map(_has_split_street, parses)):
            continue
        if any(span.tag == "street" for parse in parses for span in parse.spans):
            yield (
                f"{model.name} never splits a street, so it is bound to miss the "
                f"{format_count(split_count, 'row')} whose labels do, and the comparison is unfair. Set "
                "`street_convention: folded` under `collection`."
            )


def _has_split_street(parse: Parse) -> bool:
    return any(span.tag in _STREET_AFFIX_TAGS for span in parse.spans)
