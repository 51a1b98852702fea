"""The overhead of error-cause analysis in a full run on 100,000 recorded predictions, which needs no inference."""

from benchmarks.harness import BenchmarkRatio
from benchmarks.reports import measure_run_with_and_without

_DISABLE_CAUSES_SCRIPT = """
from pytest_mailwoman.analysis.causes import CauseAnalyzer, ErrorExplanation
CauseAnalyzer.explain_checks = lambda *_: {}
CauseAnalyzer.explain_component_loss = lambda self, id, tag: ErrorExplanation(id=id, of="loss", rows=(), causes=())
CauseAnalyzer.explain_score_change = lambda self, score, *args, **kwargs: self.explain_component_loss(score.id, "")
"""


def measure_ratios() -> list[BenchmarkRatio]:
    seconds = measure_run_with_and_without(_DISABLE_CAUSES_SCRIPT)
    return [BenchmarkRatio("a run with causes against one without, 100,000 rows", *seconds, "s", max_ratio=1.2)]
