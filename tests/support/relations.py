"""A project whose models are the functions of `wordparser`."""

import shutil

from pytest_mailwoman.checks.metamorphic.transform import load_transforms
from pytest_mailwoman.evaluation.check import Hooks
from pytest_mailwoman.gate.inputs import RunConfig
from tests.support import wordparser
from tests.support.pipeline import GateRunner
from tests.support.wordparser import make_lane_rows

RELATIONS_SPEC = """
format: 1
confidence: 0.95
baseline: python:wordparser:parse_correctly
collection: rows.jsonl
overall: {countries: [GB], improvement: -0.5}
"""
WORSE_BASELINE = "python:wordparser:parse_with_one_error"


def configure_relations_project(project, extra_yaml="", rows=None, **overrides):
    shutil.copy(wordparser.__file__, project.path)
    project.write_jsonl("rows.jsonl", rows or make_lane_rows())
    project.write_spec(extra_yaml, text=RELATIONS_SPEC, **overrides)


def format_all_relations(settings="{}"):
    return "metamorphic:\n" + "".join(f"  {name}: {settings}\n" for name in load_transforms())


def format_model_reference(name):
    return f"python:wordparser:{name}" if name.isidentifier() else name


class TransformHooks(Hooks):
    def __init__(self, transforms):
        self.transforms = transforms

    def call_hook(self, name):
        return self.transforms if name == "pytest_mailwoman_transforms" else ()


def run_relation_checks(project, candidate, baseline=None, *, transforms=(), focus=None):
    """Run all checks without pytest, and return their results by id."""
    config = RunConfig(
        "spec.yaml",
        format_model_reference(candidate),
        baseline and format_model_reference(baseline),
        focus=focus,
        cwd=project.path,
    )
    return GateRunner(config, TransformHooks(transforms)).run_checks()
