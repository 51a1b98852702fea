"""Run the gate's pipeline in this process, without pytest."""

from functools import cached_property

from pytest_mailwoman.evaluation.check import NO_HOOKS
from pytest_mailwoman.gate.inputs import load_inputs, load_plan
from pytest_mailwoman.gate.pipeline import build_evaluation, execute_run
from pytest_mailwoman.gate.reports import record_run, write_reports
from pytest_mailwoman.gate.verdict import build_verdict
from pytest_mailwoman.parsers.predictor import Predictor


class GateRunner:
    """A run whose plan is loaded immediately, and whose inputs are loaded on first use."""

    def __init__(self, config, hooks=NO_HOOKS):
        self.config, self.plan = config, load_plan(config, hooks)
        self.predictor = Predictor(use_cache=config.use_cache)

    @cached_property
    def inputs(self):
        return load_inputs(self.plan, self.config)

    @cached_property
    def evaluation(self):
        return build_evaluation(self.plan, self.inputs, self.predictor)

    def execute_run(self, check_ids=None):
        return execute_run(self.plan, self.inputs, self.predictor, check_ids)

    def run_checks(self, check_ids=None):
        return self.execute_run(check_ids).results

    def build_verdict(self):
        return build_verdict(self.execute_run())

    def publish_verdict(self, output_directory=None):
        """Run all checks, write the reports if `output_directory` is given, and record the run."""
        run = self.execute_run()
        verdict = build_verdict(run)
        if output_directory:
            write_reports(run, verdict, output_directory)
        record_run(run, verdict)
        return verdict
