"""Flatten everything in a spec that can decide a verdict, so that a version of the spec is immutable.

Every key and file counts unless it is marked as exempt: by `EXEMPT` on a field, by `ExemptDependency` on a file, or
by belonging to a section that only reports. So a new key is covered without being listed here.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from pytest_mailwoman.base import files
from pytest_mailwoman.gate.dependencies import hash_deciding_dependencies, hash_path
from pytest_mailwoman.gate.ledger import ID_LENGTH, VersionEntry
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.results.verdict import redact_check_id
from pytest_mailwoman.spec.fields import EXEMPT, OptionalCheck

_CHECK_IDS_KEY = "deciding checks"
_HASH_PREFIX = "#"
_EMPTY_SECTION = "{}"


def build_version_entry(plan: Plan) -> VersionEntry:
    """Return the settings of a confirmation `plan` by key path. Text and files are hashed, and numbers are kept."""
    deciding_sections = [section for section in plan.sections if any(check.decides for check in section.checks)]
    report_keys = {section.check_type.key for section in plan.sections}
    report_keys -= {section.check_type.key for section in deciding_sections}
    children = _get_children(plan.project.source.settings_model) or {}
    settings = dict(_flatten_value({key: value for key, value in children.items() if key not in report_keys}, ""))
    for section in deciding_sections:
        settings |= {name: _hash_value(sha256) for name, sha256 in hash_deciding_dependencies(section).items()}
    settings[_CHECK_IDS_KEY] = _hash_value(sorted(check.id for check in plan.checks if check.decides))
    name, version = plan.spec.name, plan.spec.version
    entry_id = files.hash_mapping({"name": name, "version": version, "settings": settings})[:ID_LENGTH]
    return VersionEntry(entry_id, name, version, settings)


def describe_setting_changes(earlier: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Describe each key whose value differs between two `VersionEntry.settings`."""
    changed_keys = [key for key in {**earlier, **current} if earlier.get(key) != current.get(key)]
    parent_keys = {key.rpartition(".")[0] for key in changed_keys}
    changes = []
    for key in changed_keys:
        old, new = earlier.get(key), current.get(key)
        if key == _CHECK_IDS_KEY or (key in parent_keys and _EMPTY_SECTION in (old, new)):
            continue  # another key names the cause
        if old is None or new is None:
            changes.append(f"`{key}` was {'added' if old is None else 'removed'}")
        elif old.startswith(_HASH_PREFIX) or new.startswith(_HASH_PREFIX):
            changes.append(f"`{key}` was changed")
        else:
            changes.append(f"`{key}` went from {old} to {new}")
    return changes or (["the deciding checks were changed"] if changed_keys else [])


def _flatten_value(value: object, key_path: str) -> Iterator[tuple[str, str]]:
    """Yield the key path and the stored form of each leaf of `value`."""
    children = _get_children(value)
    if children is None:
        yield key_path, str(value) if isinstance(value, int | float) else _hash_value(value)
    elif not children and key_path:
        yield key_path, _EMPTY_SECTION
    for key, child in (children or {}).items():
        yield from _flatten_value(child, f"{key_path}.{redact_check_id(key)}".lstrip("."))


def _get_children(value: object) -> dict[str, object] | None:
    """Return the parts of `value` that can decide, by key, or None for a leaf. Default values are omitted."""
    if isinstance(value, BaseModel):
        children = dict(value.model_extra or {})
        for name, field in type(value).model_fields.items():
            child = getattr(value, name)
            is_default = child == field.get_default(call_default_factory=True, validated_data=vars(value))
            # `reason: ...` alone, or a relation that only reports, leaves a section as empty as its default.
            is_empty = field.default is not None and _get_children(child) == {} and not field.is_required()
            if EXEMPT not in field.metadata and not is_default and not is_empty:
                children[field.alias or name] = child
        return children
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items() if _can_decide(item)}
    if isinstance(value, list | tuple) and any(isinstance(item, BaseModel | Mapping) for item in value):
        items = list(filter(_can_decide, value))
        keys = [str(getattr(item, "id", index)) for index, item in enumerate(items, 1)]
        return dict(zip(keys if len(set(keys)) == len(keys) else map(str, range(1, len(keys) + 1)), items, strict=True))
    return None


def _can_decide(value: object) -> bool:
    return not isinstance(value, OptionalCheck) or value.decides


def _hash_value(value: object) -> str:
    """Hash a leaf. A path stands for its file's content, and a set has no order."""
    if isinstance(value, Path):
        text = hash_path(value)
    elif isinstance(value, list | tuple | set | frozenset):
        item_hashes = [_hash_value(item) for item in value]
        text = ",".join(item_hashes if isinstance(value, list | tuple) else sorted(item_hashes))
    else:
        text = repr(value)
    return _HASH_PREFIX + files.hash_bytes(text.encode())[:12]
