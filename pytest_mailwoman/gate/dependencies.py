"""Hash the files on which a plan's checks depend, other than the models and collections."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import wrap_user_errors
from pytest_mailwoman.evaluation.check import Dependency, ExemptDependency, HashedDependency
from pytest_mailwoman.gate.plan import Plan, PlanSection

MISSING_FILE_HASH = "missing"


def hash_dependencies(plan: Plan) -> dict[str, str]:
    """Hash the files of every section of `plan`."""
    return {name: sha256 for section in plan.sections for name, sha256 in hash_section_dependencies(section).items()}


def hash_section_dependencies(plan_section: PlanSection) -> dict[str, str]:
    """Hash the paths in the section, and the files that its check type lists."""
    return _hash_by_name(plan_section, [*_iter_paths(plan_section.section), *_list_other_dependencies(plan_section)])


def hash_deciding_dependencies(plan_section: PlanSection) -> dict[str, str]:
    """Hash the dependencies that are part of the spec's version, except the paths in the section itself."""
    section_paths = set(_iter_paths(plan_section.section))
    dependencies = [item for item in _list_other_dependencies(plan_section) if not isinstance(item, ExemptDependency)]
    return _hash_by_name(plan_section, [item for item in dependencies if item not in section_paths])


def _list_other_dependencies(plan_section: PlanSection) -> list[Dependency]:
    check_type, section, context, _ = plan_section
    with wrap_user_errors(f"the check type {check_type.key} could not list its files"):
        listed = check_type.files(section, context) if check_type.files else ()
        return [item if isinstance(item, HashedDependency | ExemptDependency) else Path(item) for item in listed]


def _hash_by_name(plan_section: PlanSection, dependencies: list[Dependency]) -> dict[str, str]:
    """Key the hashes by check type and filename, without directories, so that a project can be moved."""
    known_hashes = {
        item if isinstance(item, Path) else item.path: item.sha256 if isinstance(item, HashedDependency) else None
        for item in dependencies
    }
    hashes = files.index_hashes_by_filename({path: sha256 or hash_path(path) for path, sha256 in known_hashes.items()})
    return {f"{plan_section.check_type.key}: {name}": sha256 for name, sha256 in hashes.items()}


def find_changed_dependencies(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the names whose hashes differ, or that only one of the mappings has."""
    return sorted(name for name in {*recorded, *current} if recorded.get(name) != current.get(name))


def _iter_paths(value: object) -> Iterator[Path]:
    """Yield every `Path` nested in a section of the spec."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from _iter_paths(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_paths(item)


def hash_path(path: Path) -> str:
    """Hash a file, or a directory without its hidden files and bytecode. A missing path gives `MISSING_FILE_HASH`."""
    if not path.is_dir():
        return files.hash_file(path) if path.exists() else MISSING_FILE_HASH
    members = {member.relative_to(path).as_posix(): member for member in path.rglob("*") if member.is_file()}
    names = [name for name in members if "/." not in f"/{name}" and "__pycache__" not in name]
    return files.hash_mapping({name: files.hash_file(members[name]) for name in names})
