"""Fictional towns, each with a larger, distant town of the same name, and a release project that uses them."""

import json

from pytest_mailwoman.address.spans import Parse, Point
from pytest_mailwoman.gate.inputs import RunConfig
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.places import GeocodingQuery
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver
from pytest_mailwoman.geocoding.sources import GazetteerEntry
from tests.support.pipeline import GateRunner
from tests.support.project import make_street_name

TOWNS = {
    "Alderton": Point(44.0, -72.0),
    "Birchby": Point(44.5, -72.0),
    "Cedarham": Point(44.0, -73.0),
    "Dunwick": Point(44.5, -73.0),
}
GEOCODING_SPEC = """
format: 1
confidence: 0.95
baseline: old.jsonl
collection: rows.jsonl
overall: {countries: [US], improvement: -0.5}
geocoding:
  min_rows: 50
"""
VERMONT_CLAIM = "claims: {vermont: {select: {region: VT}, within_km: 10, minimum: 0.9}}"


def make_locality(name, point, region="VT", country="US", **fields):
    return GazetteerEntry("locality", name, country, Point(*point), regions=frozenset({region} - {""}), **fields)


def make_gazetteer_entries(towns=TOWNS):
    """Return `towns` in Vermont, and larger towns with the names in `TOWNS` five degrees to the south."""
    homonyms = [make_locality(name, (lat - 5, lon), "NJ", population=9000) for name, (lat, lon) in TOWNS.items()]
    return [*(make_locality(name, point, population=100) for name, point in towns.items()), *homonyms]


def make_resolver(path, entries=None, ranking="region"):
    if entries is not None:
        build_gazetteer(entries, path)
    return EmbeddedResolver(path.name, Gazetteer(path), ranking)


def make_query(country="US", **components):
    return GeocodingQuery(", ".join(components.values()), country, Parse(unplaced=tuple(components.items())))


def resolve_components(resolver, country="US", **components):
    return resolver.resolve([make_query(country, **components)])[0]


def make_town_rows(rows_per_town=25):
    """Return labelled rows within 3 km of their town's point."""
    return [
        {
            "raw": f"{number} {make_street_name(number)}, {name}, VT",
            "country": "US",
            "components": {
                "house_number": str(number),
                "street": make_street_name(number),
                "locality": name,
                "region": "VT",
            },
            "lat": lat + number / rows_per_town * 0.025,
            "lon": lon,
        }
        for name, (lat, lon) in TOWNS.items()
        for number in range(1, rows_per_town + 1)
    ]


def make_town_predictions(rows, omit_region=lambda row: False):
    """Return the labels as recorded predictions, without the region where `omit_region(row)`."""
    return [
        {
            "raw": row["raw"],
            "components": {
                tag: value for tag, value in row["components"].items() if tag != "region" or not omit_region(row)
            },
        }
        for row in rows
    ]


def make_baseline_predictions(rows):
    """Return predictions that differ from the labels only by a tag that no resolver reads, on the first row."""
    first, *others = make_town_predictions(rows)
    return [first | {"components": first["components"] | {"venue": "elsewhere"}}, *others]


def match_locality(town):
    return lambda row: row["components"].get("locality") == town


def configure_geocoding_project(project, *lines, resolver="places.sqlite", rows=None, has_same_models=False):
    """Write the rows, two models, a gazetteer, and a spec with `lines` under `geocoding:`. Return the rows."""
    rows = rows or make_town_rows()
    project.write_jsonl("rows.jsonl", rows)
    project.write_jsonl("new.jsonl", make_town_predictions(rows))
    project.write_jsonl("old.jsonl", (make_town_predictions if has_same_models else make_baseline_predictions)(rows))
    build_gazetteer(make_gazetteer_entries(), project.path / "places.sqlite")
    lines = [*[f"resolver: {resolver}"] * bool(resolver), *(lines or [VERMONT_CLAIM])]
    project.write_spec(text=GEOCODING_SPEC + "".join(f"  {line}\n" for line in lines))
    return rows


def make_square_ring(lon, lat, half_width):
    return [[lon + x * half_width, lat + y * half_width] for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))]


def make_geojson_feature(geometry_type, coordinates, **properties):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path


def run_geocoding_checks(project, candidate="new.jsonl"):
    """Run the geocoding checks without pytest, and return their results by id."""
    gate = GateRunner(RunConfig("spec.yaml", candidate, cwd=project.path))
    return gate.run_checks({check.id for check in gate.plan.checks if "geocode::" in check.id})
