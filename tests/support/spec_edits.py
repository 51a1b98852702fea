"""Edits of a spec, generated from its JSON Schema so that a new key is tried without being listed."""

import copy
from functools import cache

from pytest_mailwoman.cli.project import build_json_schema

_VALUES_BY_TYPE = {
    "number": [0.5, 0.8],
    "integer": [1000],
    "boolean": [True],
    "string": ["other", "US", "street", "old.jsonl"],
}
_MAPPING_KEYS = {"countries": "US", "metamorphic": "lowercase", "relations": "lowercase"}


@cache
def list_schema_edits():
    """Return (key path, value) pairs for every key of the schema. None removes the key. Many values are invalid."""
    schema = build_json_schema("spec")
    edits = dict.fromkeys(_iter_edits(schema, (), schema["$defs"], ()))
    return [edit for edit in edits if edit[0]]


def _iter_edits(node, key_path, definitions, ancestors):
    if reference := node.get("$ref"):
        if reference not in ancestors:
            yield from _iter_edits(
                definitions[reference.rpartition("/")[2]], key_path, definitions, (*ancestors, reference)
            )
        return
    yield key_path, None
    for option in (*node.get("anyOf", ()), *filter(None, [node.get("items")])):
        yield from _iter_edits(option, key_path, definitions, ancestors)
    for key, child in node.get("properties", {}).items():
        yield from _iter_edits(child, (*key_path, key), definitions, ancestors)
    if isinstance(child := node.get("additionalProperties"), dict):
        yield from _iter_edits(child, (*key_path, _MAPPING_KEYS.get(key_path[-1], "name")), definitions, ancestors)
    types = [node["type"]] if isinstance(node.get("type"), str) else node.get("type", ())
    for value in node.get("enum") or [value for name in types for value in _VALUES_BY_TYPE.get(name, ())]:
        yield key_path, value


def apply_edit(spec, key_path, value):
    """Return a copy of `spec` with `value` at `key_path`. In a list, the edit applies to the last item."""
    parent = spec = copy.deepcopy(spec)
    for key in key_path[:-1]:
        if not isinstance(parent.get(key), dict | list):
            parent[key] = {}
        parent = parent[key][-1] if isinstance(parent[key], list) else parent[key]
    parent[key_path[-1]] = value
    if value is None:
        del parent[key_path[-1]]
    return spec
