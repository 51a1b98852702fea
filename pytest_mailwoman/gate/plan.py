"""Load a spec with its check types, and compile it into the checks of one run."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion, wrap_user_errors
from pytest_mailwoman.base.yaml import read_yaml
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import NO_HOOKS, NO_SECTION, Check, Context, Dependency, Hooks, Kind
from pytest_mailwoman.evaluation.context import iter_inputs
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.gate.input_source import InputSource, SpecInputSource
from pytest_mailwoman.gate.ledger import get_machine_ledger_path
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.spec.model import Spec, extend_model

CHECKS_HOOK = "pytest_mailwoman_checks"
_USER_DEFINED = "<user-defined>"
_CHECK_TYPE_MODULES = (
    "checks.exact_match",
    "checks.metamorphic.check_type",
    "geocoding.check_type",
    _USER_DEFINED,
    "checks.legacy.check_type",
    "checks.regression",
    "training.smoke",
    "checks.evidence",
)
"""The only list of check types, in execution order. Each module implements `CHECKS_HOOK`."""
_UPSTREAM_FORMAT_MODULES = {"schemaVersion": "mailwoman.input_source"}
"""Maps a key that identifies another tool's spec to the module whose `load_input_source` reads it."""
_SPEC_DIRECTORY = "release_specs"


@dataclass(frozen=True)
class Project:
    """A spec's input source, and the check types that can read the spec."""

    source: InputSource
    check_types: list[Kind]
    hooks: Hooks
    is_packaged: bool
    """The spec is one that ships with this package, so it cannot approve."""

    @property
    def spec(self) -> Spec:
        return self.source.spec


class PlanSection(NamedTuple):
    """The checks that one check type planned from its section of the spec."""

    check_type: Kind
    section: Any
    context: Context
    checks: list[Check]


@dataclass(frozen=True)
class Plan:
    """The checks of one run. Compiling it loads no model and no collection."""

    project: Project
    sections: list[PlanSection]
    is_selection_run: bool = False
    focus: str | None = None

    @property
    def spec(self) -> Spec:
        return self.project.spec

    @cached_property
    def checks(self) -> list[Check]:
        """All checks, in execution order."""
        return [check for section in self.sections for check in section.checks]

    @property
    def is_confirmation_run(self) -> bool:
        """Whether the run is meant to approve: it is neither a selection run nor a focused one."""
        return not self.is_selection_run and self.focus is None

    @property
    def threshold_test(self) -> ThresholdTest:
        """The test of a first look."""
        requirement_count = sum(check.role == "requirement" for check in self.checks)
        return ThresholdTest(self.spec.alpha, requirement_count, self.spec.count_groups_once)

    def iter_inputs(self, collection: Collection, checks: Sequence[Check] | None = None) -> Iterator[ParserInput]:
        """Yield every parser input that `checks` need (by default, all checks), with duplicates."""
        check_inputs = (check.iter_inputs(collection) for check in (self.checks if checks is None else checks))
        return chain(iter_inputs(collection.complete_rows), *check_inputs)


class SpecLocation(NamedTuple):
    path: Path
    is_packaged: bool


def find_spec(name: str, relative_to: Path = Path()) -> SpecLocation:
    """Resolve a path, or look up a bare file name in `release_specs/` and then among the packaged specs."""
    path = relative_to / files.expand_user(name)
    if path.exists() or Path(name).name != name:
        return SpecLocation(path, is_packaged=False)
    packaged_directory = files.get_packaged_directory() / _SPEC_DIRECTORY
    directories = relative_to / _SPEC_DIRECTORY, packaged_directory
    for directory in directories:
        if (directory / name).is_file():
            return SpecLocation(directory / name, is_packaged=directory is packaged_directory)
    names = {path.name for directory in (relative_to, *directories) for path in directory.glob("*.yaml")}
    raise InputError(
        f"no spec is named {name!r} here or in {_SPEC_DIRECTORY}/. {format_suggestion(name, sorted(names))}"
    )


def load_project(
    name: str | Path, relative_to: Path = Path(), hooks: Hooks = NO_HOOKS, *, collection_directory: str | None = None
) -> Project:
    """Read and validate the spec `name`, in our format or in Mailwoman's.

    `collection_directory` locates the collections of a spec that has no paths. Calling `hooks` can be slow,
    so they are called only if the spec has a key that no built-in check type declares.
    """
    path, is_packaged = find_spec(str(name), relative_to)
    document = read_yaml(path)
    keys = document.value.keys() if isinstance(document.value, dict) else ()
    for key, module in _UPSTREAM_FORMAT_MODULES.items():
        if key in keys:
            location = collection_directory or os.environ.get("MW_COLLECTION")
            directory = (relative_to / files.expand_user(location)).absolute() if location else None
            source = _import_package_module(module).load_input_source(document, directory)
            check_types = [*source.list_check_types(), *_load_builtin_check_types("checks.evidence")]
            return Project(source, check_types, hooks, is_packaged)
    check_types = load_check_types(NO_HOOKS)
    if not {key.lower() for key in keys} <= build_spec_model(check_types).model_fields.keys():
        check_types = load_check_types(hooks)
    spec = build_spec_model(check_types).from_document(document)
    if is_packaged and not spec.ledger:  # its directory belongs to the installation
        spec = spec.model_copy(update={"ledger": get_machine_ledger_path(spec)})
    return Project(SpecInputSource(spec), check_types, hooks, is_packaged)


def compile_plan(project: Project, *, is_selection_run: bool = False, focus: str | None = None) -> Plan:
    """Plan the checks of every section of the spec or, with `focus`, only those of `--mw-focus`."""
    spec = project.spec
    sections: list[PlanSection] = []
    checks: list[Check] = []
    for check_type in project.check_types if focus is None else _load_builtin_check_types("checks.focus"):
        section = None if check_type.section is NO_SECTION else spec.get_section(check_type.key)
        if check_type.section is NO_SECTION or section not in (None, {}, ()):
            context = Context(spec, is_selection_run, list(checks), focus, project.hooks)
            sections.append(PlanSection(check_type, section, context, _plan_checks(check_type, section, context)))
            checks += sections[-1].checks
    check_ids = [check.id for check in checks]
    if len(set(check_ids)) < len(check_ids):
        raise spec.error(f"two checks are named {max(check_ids, key=check_ids.count)}. Rename one.")
    return Plan(project, sections, is_selection_run, focus)


def load_check_types(hooks: Hooks) -> list[Kind]:
    """Return the built-in and the user-defined check types, in execution order."""
    check_types: list[Kind] = []
    for module in _CHECK_TYPE_MODULES:
        if module == _USER_DEFINED:
            check_types += (_add_source_files(_validate_check_type(item)) for item in hooks.call_hook(CHECKS_HOOK))
        else:
            check_types += _load_builtin_check_types(module)
    keys = [check_type.key for check_type in check_types]
    if len(set(keys)) < len(keys):
        raise InputError(f"two check types have the key {max(keys, key=keys.count)}. Rename yours.")
    return check_types


def build_spec_model(check_types: Sequence[Kind]) -> type[Spec]:
    """Return a subclass of `Spec` with a field for each check type's section."""
    sections = {check_type.key: check_type.section for check_type in check_types}
    return extend_model(Spec, {key: section for key, section in sections.items() if section is not NO_SECTION})


def _import_package_module(name: str) -> Any:
    return importlib.import_module(f"pytest_mailwoman.{name}")


def _load_builtin_check_types(module: str) -> list[Kind]:
    return list(getattr(_import_package_module(module), CHECKS_HOOK)())


def _validate_check_type(check_type: object) -> Kind:
    if not isinstance(check_type, Kind):
        raise InputError(f"{CHECKS_HOOK} returned {check_type!r:.60}. Return a list of `Kind`s.")
    key = check_type.key
    if not re.fullmatch("[a-z][a-z0-9_]*", str(key)):
        raise InputError(f"a check type cannot have the key {key!r}. Use lowercase letters, digits and `_`.")
    if key in Spec.model_fields or hasattr(Spec, key):
        raise InputError(f"the spec reserves the key {key}. Rename your check type.")
    if check_type.section is None:
        raise InputError(f"the check type {key} has no section, so no spec can enable it. Give it a type.")
    return check_type


def _add_source_files(check_type: Kind) -> Kind:
    """Return a copy of the user-defined `check_type` whose `files` include the source of the hook."""

    def list_files(section: Any, context: Context) -> Iterator[Dependency]:
        yield from check_type.files(section, context) if check_type.files else ()
        yield from context.hooks.list_source_files(CHECKS_HOOK)

    return replace(check_type, files=list_files)


def _plan_checks(check_type: Kind, section: Any, context: Context) -> list[Check]:
    """Call the check type's `plan`, and validate what it returns."""
    key = check_type.key
    with wrap_user_errors(f"the check type {key} could not plan its checks"):
        checks = list(check_type.plan(section, context))
    for check in checks:
        if not isinstance(check, Check) or not re.fullmatch(r"\w+::.+", check.id):
            raise InputError(
                f"the check type {key} planned {check!r:.80}. Return checks from `share_checks`, "
                "with ids such as `KIND::NAME`."
            )
    if section is not None and not checks:
        raise context.spec.error(f"`{key}` defines no check. Fill it in, or remove it.", key)
    return checks
