"""A release in Mailwoman's file formats: a spec, frozen collections, audits, and two models' predictions."""

import hashlib
import json

from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.pipeline import GateRunner
from tests.support.project import make_street_name, write_jsonl

UPSTREAM_SPEC_FILENAME = "release-requirements.v7.json"
ADDRESS_SELECTOR = {"kinds": ["address"]}


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def hash_canonical_json(value):
    return compute_sha256(json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def make_labelled_row(tagged_texts, country, source, id, **fields):
    """Return a row built from (tag, text) pairs. A tag of None leaves its text unlabelled."""
    raw, starts, ends, tags = "", [], [], []
    for tag, text in tagged_texts:
        raw += " " if raw else ""
        if tag:
            starts.append(len(raw.encode("utf-16-le")) // 2)
            ends.append(len((raw + text).encode("utf-16-le")) // 2)
            tags.append(tag)
        raw += text
    spans = {"span_starts": starts, "span_ends": ends, "span_tags": tags}
    return {"raw": raw, **spans, "country": country, "source": source, "source_id": id, "group": id} | fields


def make_upstream_row(number, country="US", source="register", *, street=None, **fields):
    street = street or make_street_name(number)
    tagged_texts = [("house_number", str(number)), ("street", street), ("locality", f"{source}-{country}")]
    return make_labelled_row(tagged_texts, country, source, f"{country}{number}", **fields)


def make_upstream_rows(rows_per_country=200, countries=("US", "FR"), source="register"):
    return [
        make_upstream_row(number, country, source) for country in countries for number in range(1, rows_per_country + 1)
    ]


def get_row_id(row):
    source_id = row["source_id"] or f"raw-sha256:{compute_sha256(row['raw'].encode())}"
    return f"{row['source']}:{source_id}"


def get_house_number(row):
    return int(row["raw"].split()[0])


def get_spans(row):
    return list(zip(row["span_tags"], row["span_starts"], row["span_ends"], strict=True))


def write_frozen_collection(directory, name, rows, provenance=lambda row: "verified_unseen", **fields):
    """Write the rows, the manifest and, unless `provenance` is None, the audit. Return the id and SHA-256 to pin."""
    digest = compute_sha256(write_jsonl(directory / f"{name}.rows.jsonl", rows).read_bytes())
    sampling, sources = {"method": "every-row", "subset": "Zürich"}, sorted({row["source"] for row in rows})
    identity = {"drawnFrom": "0" * 64, "rows": digest, "sampling": sampling, "sources": sources}
    version = hash_canonical_json(identity)[:16]
    manifest = {
        "schemaVersion": 2,
        "datasetID": name,
        "version": version,
        "drawnFrom": {"sha256": "0" * 64},
        "sampling": sampling,
        "sources": sources,
        "rowsFile": {"path": f"{name}.rows.jsonl", "sha256": digest, "rows": len(rows)},
        "rows": [{"rowID": get_row_id(row), "group": row["group"]} for row in rows],
    }
    (directory / f"{name}.json").write_text(json.dumps(manifest | fields, indent="\t"))
    if provenance:
        audit = {"dataset": {"datasetID": name, "version": version, "rowsSHA256": digest}}
        provenance_by_id = {get_row_id(row): provenance(row) for row in rows if provenance(row)}
        classes = {id: {"provenance": value, "evidence": "by id"} for id, value in provenance_by_id.items()}
        content = {"audit": audit, "auditSHA256": hash_canonical_json(audit), "rows": classes}
        (directory / f"{name}.provenance.json").write_text(json.dumps(content))
    return {"id": f"{name}@{version}", "sha256": digest}


def make_geocoder_response(row, *, is_correct=True):
    """Return a geocoder's response for `row`. An incorrect one has the components but an empty hierarchy."""
    values = {tag: row["raw"][start:end] for tag, start, end in get_spans(row)}
    hierarchy = [{"tag": tag, "value": value} for tag, value in values.items() if is_correct]
    return {"raw": row["raw"], "components": values, "hierarchy": hierarchy}


def make_country_requirement(code, minimum=0.8):
    return {"id": f"country-{code}", "kind": "country", "country": code, "minimum": minimum, "select": ADDRESS_SELECTOR}


def make_capability_requirement(id, select, **thresholds):
    return {"id": id, "kind": "capability", "metric": "exact_parse", "select": select} | thresholds


def make_geocode_requirement(countries=("US", "FR")):
    claim = {"id": "placed", "kind": "geocode", "metric": "geocode_outcome", "countries": list(countries)}
    return claim | {"maxLoss": 0.1, "sameModelAdmitted": ["verified_unseen", "known_overlap"]}


def make_upstream_spec():
    options = {"postcodeRepair": True, "localeHint": "row.country"}
    return {
        "schemaVersion": 4,
        "specVersion": "7",
        "requirements": [make_country_requirement("US"), make_country_requirement("FR")],
        "objective": {"countries": ["US", "FR"], "select": ADDRESS_SELECTOR, "minimumImprovement": 0},
        "identities": {
            "dataset": [],
            "scorer": {"revision": "24d48aec5c"},
            "inference": {"options": options},
            "published": {"sha256": None},
            "candidate": {"sha256": None},
        },
        "statistics": {
            "confidenceLevel": 0.95,
            "multipleComparison": "bonferroni",
            "samplingUnit": "group",
            "rowsIndependent": False,
        },
        "provenance": {
            "admitted": {"minimum": ["verified_unseen", "unseen_by_candidate"], "comparative": ["verified_unseen"]}
        },
        "evaluations": {"development": {"ids": []}, "confirmation": {"ids": []}},
    }


class UpstreamRelease:
    """A release with a perfect new.jsonl, a worse old.jsonl, and a spec that new.jsonl passes."""

    def __init__(self, project):
        self.project, self.collection_directory = project, project.path / "heldout"
        self.spec = make_upstream_spec()
        self.write_rows(make_upstream_rows())

    def write_rows(
        self,
        rows,
        is_candidate_incorrect=lambda row: False,
        is_baseline_incorrect=lambda row: get_house_number(row) % 5 == 0,
        **options,
    ):
        self.pin_collections(write_frozen_collection(self.collection_directory, "confirm", rows, **options))
        self.write_predictions(rows, is_candidate_incorrect, is_baseline_incorrect)

    def pin_collections(self, *pins):
        self.spec["identities"]["dataset"] = list(pins)
        self.spec["evaluations"]["confirmation"]["ids"] = [pin["id"] for pin in pins]

    def write_predictions(self, rows, is_candidate_incorrect, is_baseline_incorrect):
        for arm, name, is_incorrect in (
            ("candidate", "new.jsonl", is_candidate_incorrect),
            ("published", "old.jsonl", is_baseline_incorrect),
        ):
            predictions = [{"raw": row["raw"], "spans": get_spans(row)[is_incorrect(row) :]} for row in rows]
            self.record_predictions(arm, name, predictions)

    def record_predictions(self, arm, name, predictions):
        self.spec["identities"][arm]["sha256"] = compute_sha256(
            self.project.write_jsonl(name, predictions).read_bytes()
        )

    def write_geocodes(self, arm, responses):
        name = f"geocode.{arm}.{self.spec['identities'][arm]['sha256'][:16]}.jsonl"
        return write_jsonl(self.collection_directory / name, responses)

    def write_spec(self):
        (self.project.path / UPSTREAM_SPEC_FILENAME).write_text(json.dumps(self.spec, indent="\t"))

    def build_gate(self, candidate="new.jsonl", baseline="old.jsonl", **options):
        self.write_spec()
        return GateRunner(
            RunConfig(UPSTREAM_SPEC_FILENAME, candidate, baseline, "heldout", cwd=self.project.path, **options)
        )

    def build_verdict(self, **options):
        return self.build_gate(**options).build_verdict()

    def run_checks(self, **options):
        return self.build_gate(**options).run_checks()

    def run_pytest(self, *arguments, candidate="new.jsonl", baseline="old.jsonl", **options):
        self.write_spec()
        input_options = "--mw-collection=heldout", f"--mw-baseline={baseline}"
        return self.project.run(*input_options, *arguments, candidate=candidate, spec=UPSTREAM_SPEC_FILENAME, **options)

    def read_report_json(self, name="release-verdict.json"):
        return json.loads((self.project.path / "mw-report" / name).read_text(encoding="utf-8"))
