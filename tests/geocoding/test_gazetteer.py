import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pyproj
import pytest
import shapefile
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver
from pytest_mailwoman.geocoding.sources import GazetteerEntry
from tests.support.geography import (
    make_gazetteer_entries,
    make_geojson_feature,
    make_locality,
    make_resolver,
    make_square_ring,
    resolve_components,
    write_geojson,
)

OUTPUT_PATH = Path("out.sqlite")


@pytest.fixture
def run_build(mw_eval, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: mw_eval("gazetteer", "build", "--out", OUTPUT_PATH, *arguments)


def format_geonames_line(name, lat, lon, code="PPL", admin_code="VT", population=0, aliases="", country="US"):
    feature_class = "A" if code == "ADM1" else "H" if code == "LK" else "P"
    cells = [1, name, name, aliases, lat, lon, feature_class, code, country, "", admin_code, "", "", "", population]
    return "\t".join(map(str, [*cells, "", "", "", "2020-01-01"])) + "\n"


def load_polygon(resolver, name):
    place = resolve_components(resolver, locality=name)
    return resolver.gazetteer.load_polygons([place.id])[place.id]


def test_ranking_prefers_region_then_postcode_over_population(tmp_path):
    postcode = GazetteerEntry("postcode", "05999", "US", Point(44.01, -72), regions=frozenset({"Vermont"}))
    vermont = GazetteerEntry("region", "Vermont", "US", Point(44.2, -72.5))
    resolver = make_resolver(tmp_path / "g.sqlite", [*make_gazetteer_entries(), postcode, vermont])
    assert resolve_components(resolver, locality="alderton").label == "Alderton, New Jersey"
    assert resolve_components(resolver, locality="Alderton", region="vt").label == "Alderton, Vermont"
    assert resolve_components(resolver, locality="Alderton", postcode="05999-1234").label == "Alderton, Vermont"
    assert resolve_components(resolver, locality="Alderton", region="Nowhere").label == "Alderton, New Jersey"
    assert resolve_components(resolver, locality="Unknown", region="VT", postcode="05999").label == "05999, Vermont"
    assert resolve_components(resolver, locality="Unknown", region="VT").label == "the middle of Vermont"
    assert resolve_components(resolver, locality="Unknown") is None
    assert resolve_components(resolver, "FR", locality="Alderton") is None


def test_population_ranking_ignores_region(tmp_path):
    resolver = make_resolver(tmp_path / "g.sqlite", make_gazetteer_entries(), "population")
    assert resolve_components(resolver, locality="Alderton", region="VT").label == "Alderton, New Jersey"


def test_build_keeps_same_name_towns_in_different_regions(tmp_path):
    towns = [make_locality("Twin", (39.1, -94.6), "MO"), make_locality("Twin", (39.1, -94.62), "KS")]
    assert build_gazetteer(towns, tmp_path / "g.sqlite").localities == 2


@settings(max_examples=10)
@given(
    st.permutations([*make_gazetteer_entries(), make_locality("Birchby", (44.51, -72), aliases=frozenset({"Birch"}))])
)
def test_build_output_is_independent_of_entry_order(tmp_path_factory, entries):
    directory = tmp_path_factory.mktemp("order")
    build_gazetteer(entries, directory / "permuted")
    build_gazetteer(sorted(entries, key=repr), directory / "sorted")
    assert (directory / "permuted").read_bytes() == (directory / "sorted").read_bytes()


def test_build_reads_geonames_places_postcodes_and_admin_codes(run_build):
    Path("FR.txt").write_text(
        format_geonames_line("Mende", 44.52, 3.5, admin_code="76", population=12000, aliases="Mimate", country="FR")
        + format_geonames_line("Lac", 44.6, 3.5, "LK", country="FR")
        + format_geonames_line("Ruine", 44.7, 3.5, "PPLQ", country="FR"),
        encoding="utf-8",
    )
    Path("admin1CodesASCII.txt").write_text("FR.76\tOccitanie\tOccitanie\t1\n", encoding="utf-8")
    with zipfile.ZipFile("postal.zip", "w") as archive:
        archive.writestr("readme.txt", "Not a table.")
        archive.writestr("FR.txt", "FR\t48000\tMende\tOccitanie\t76\tLozère\t48\t\t\t44.5\t3.49\t5\n")
    assert run_build("FR.txt", "admin1CodesASCII.txt", "postal.zip").out.split()[2:8:1] == [
        *("localities", "1", "regions", "1", "postcodes", "1")
    ]
    resolver = make_resolver(OUTPUT_PATH)
    mende = resolve_components(resolver, "FR", locality="Mimate")
    assert (mende.label, mende.point, mende.population) == ("Mende, Occitanie", (44.52, 3.5), 12000)
    assert resolve_components(resolver, "FR", postcode="48000").point == (44.5, 3.49)


def test_build_infers_region_by_containment_and_merges_population(run_build):
    write_geojson(
        Path("towns.geojson"), make_geojson_feature("Polygon", [make_square_ring(-72, 44, 0.1)], NAME="Alderton")
    )
    write_geojson(Path("states.json"), make_geojson_feature("Polygon", [make_square_ring(-72, 44, 1)], name="Vermont"))
    Path("US.txt").write_text(format_geonames_line("Alderton", 44.02, -72, population=700), encoding="utf-8")
    assert run_build("towns.geojson", "US.txt", "--regions", "states.json", "--country", "us").ret == 0
    town = resolve_components(make_resolver(OUTPUT_PATH), locality="Alderton")
    assert (town.label, town.population, town.point) == ("Alderton, Vermont", 700, pytest.approx((44, -72)))


def test_build_reads_whos_on_first_directory(run_build):
    def write_record(file, id, name, placetype="locality", geometry=("Point", [-72, 44]), **extra_properties):
        properties = {"wof:id": id, "wof:name": name, "wof:placetype": placetype, "wof:country": "CA"}
        Path("data/1", file).write_text(
            json.dumps(make_geojson_feature(*geometry, **properties, **extra_properties)), encoding="utf-8"
        )

    Path("data/1").mkdir(parents=True)
    write_record("1.geojson", 1, "Quebec", "region", **{"wof:abbreviation": "QC"})
    extra_properties = {"wof:hierarchy": [{"region_id": 1}], "name:fra_x_preferred": ["Aulnaie"], "lbl:latitude": 44.05}
    polygon = ("Polygon", [make_square_ring(-72, 44, 0.1)])
    write_record("2.geojson", 2, "Alderton", geometry=polygon, **extra_properties, **{"lbl:longitude": -72})
    write_record("2-alt-other.geojson", 2, "Other")
    write_record("3.geojson", 3, "Gone", **{"edtf:deprecated": "2019-01-01"})
    write_record("4.geojson", 4, "Shire", "county")
    write_record("5.geojson", 5, "Null Island", geometry=("Point", [0, 0]))
    assert run_build("data").out.split()[2:4] == ["localities", "1"]
    town = resolve_components(make_resolver(OUTPUT_PATH), "CA", locality="Aulnaie")
    assert (town.label, town.point, town.matches_region("QC", "CA")) == ("Alderton, Quebec", (44.05, -72), True)


def test_build_reads_quantized_topojson_with_shared_arc(run_build):
    shapes = [
        {"type": "Polygon", "arcs": [[0, 1]], "properties": {"town": "WEST"}},
        {"type": "MultiPolygon", "arcs": [[[2, -1]]], "properties": {"town": "EAST"}},
        {"type": "Point", "coordinates": [4, 4], "properties": {"town": "DOT"}},
    ]
    topology = {
        "type": "Topology",
        "transform": {"scale": [0.5, 0.25], "translate": [10, 40]},
        "arcs": [[[1, 0], [0, 1]], [[1, 1], [-1, 0], [0, -1], [1, 0]], [[1, 0], [2, 0], [0, 1], [-2, 0]]],
        "objects": {"towns": {"type": "GeometryCollection", "geometries": shapes}},
    }
    Path("map.json").write_text(json.dumps(topology), encoding="utf-8")
    assert "Did you mean 'towns'?" in run_build("map.json#town", "--country", "US").err
    assert run_build("map.json#towns", "--country", "US").ret == 0
    resolver = make_resolver(OUTPUT_PATH)
    assert load_polygon(resolver, "West").bounds == (10, 40, 10.5, 40.25)
    assert load_polygon(resolver, "East").bounds == (10.5, 40, 11.5, 40.25)
    assert resolve_components(resolver, locality="Dot").point == (41, 12)


def test_build_reprojects_shapefile_to_degrees(run_build):
    x, y = pyproj.Transformer.from_crs(4326, 32618, always_xy=True).transform(-74, 44)
    with shapefile.Writer("towns") as writer:
        writer.field("LABEL", "C")
        writer.poly([make_square_ring(x, y, 1000)[::-1]])
        writer.record("Élan")
    assert "the properties are: label" in run_build("towns.shp", "--country", "US").err
    assert "not on Earth" in run_build("towns.shp", "--country", "US", "--name-field", "LABEL").err
    Path("towns.prj").write_text(pyproj.CRS(32618).to_wkt("WKT1_ESRI"), encoding="utf-8")
    assert run_build("towns.shp", "--country", "US", "--name-field", "LABEL").ret == 0
    assert resolve_components(make_resolver(OUTPUT_PATH), locality="Elan").point == pytest.approx((44, -74))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.geojson", json.dumps(make_geojson_feature("Point", [44, -122], name="A")), "feature 1: latitude -122.0"),
        (
            "a.geojson",
            json.dumps(make_geojson_feature("Polygon", [make_square_ring(44, 122, 1)], name="A")),
            "[longitude, latitude]",
        ),
        ("a.geojson", json.dumps(make_geojson_feature("Point", [1, 1], name="A")), "Give --country"),
        ("a.geojson", json.dumps(make_geojson_feature("Blob", [1, 1], name="A")), "feature 1 is malformed"),
        ("a.geojson", "[1, 2]", "not GeoJSON"),
        ("a.txt", "\n" + format_geonames_line("A", 91, 0), "a.txt:2: latitude 91"),
        ("a.txt", "name,lat,lon\n", "1 tab-separated columns"),
        ("a.zip", "text", "cannot be unzipped"),
        ("a.shp", "text", ".dbf"),
        ("a.kml", "<kml/>", "A source is"),
    ],
)
def test_build_rejects_invalid_source_without_writing(run_build, name, content, message):
    Path(name).write_text(content, encoding="utf-8")
    output = run_build(name)
    assert (output.ret, OUTPUT_PATH.exists()) == (4, False)
    assert message in output.err


ADMIN_SQL = """
CREATE TABLE spr (id, parent_id, name, placetype, country, latitude, longitude, is_current, is_deprecated);
CREATE TABLE names (id, name, placetype, country, language, privateuse, official);
CREATE TABLE place_population (id, population);
CREATE TABLE ancestors (id, ancestor_id, ancestor_placetype);
CREATE VIRTUAL TABLE place_search USING fts5(wof_id UNINDEXED, name, alt_names);
INSERT INTO spr VALUES
    (1, -1, 'Vermont', 'region', 'US', 44.1, -72.7, 1, 0),
    (2, -1, 'West Virginia', 'region', 'US', 38.6, -80.6, 1, 0),
    (3, 1, 'St. Albans', 'localadmin', 'US', 44.8, -73.1, -1, 0),
    (4, 2, 'Saint Albans', 'locality', 'US', 38.4, -81.8, 1, 0),
    (5, 1, 'Saint Albans', 'locality', 'US', 44.0, -72.0, 1, 1),
    (6, 1, 'Saint Albans', 'locality', 'US', 0, 0, 1, 0),
    (7, 1, 'Saint Albans', 'locality', 'US', 44.0, -72.0, 0, 0),
    (8, 1, 'Saint Albans Bay', 'locality', 'US', 44.0, -72.0, 1, 0),
    (9, 1, 'Swapped', 'locality', 'US', -122.0, 44.0, 1, 0);
INSERT INTO names (id, name) VALUES (3, 'Rail City');
INSERT INTO place_population VALUES (3, 6000), (4, 11000), (5, 99000), (6, 99000), (7, 99000), (8, 99000);
INSERT INTO ancestors SELECT id, id, placetype FROM spr UNION SELECT id, parent_id, 'region' FROM spr WHERE id > 2;
INSERT INTO place_search SELECT id, name, (SELECT group_concat(name) FROM names WHERE id = spr.id) FROM spr;
"""


def write_sqlite(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_gazetteer_reads_mailwoman_admin_schema_without_modifying_it(tmp_path):
    admin_path = write_sqlite(tmp_path / "admin #1?.db", ADMIN_SQL)
    geometry = json.dumps({"type": "Polygon", "coordinates": [make_square_ring(-73.1, 44.8, 0.1)]})
    polygons_sql = f"CREATE TABLE polygons (id, geom); INSERT INTO polygons VALUES (3, '{geometry}');"
    original_bytes = admin_path.read_bytes()
    resolver = EmbeddedResolver("admin", Gazetteer(admin_path, write_sqlite(tmp_path / "shapes.db", polygons_sql)))
    assert resolve_components(resolver, locality="saint albans", region="VT").id == 3
    assert resolve_components(resolver, locality="St Albans").label == "Saint Albans, West Virginia"
    assert load_polygon(resolver, "Rail City").area == pytest.approx(0.04)
    assert [resolve_components(resolver, locality=name) for name in ('Albans" OR "Bay', "-", "NOT*")] == [None] * 3
    with pytest.raises(InputError, match="'Swapped' is at latitude -122"):
        resolve_components(resolver, locality="Swapped")
    assert admin_path.read_bytes() == original_bytes


def test_gazetteer_rejects_other_files(tmp_path):
    (tmp_path / "text").write_text("Alderton\n" * 99, encoding="utf-8")
    write_sqlite(tmp_path / "other", "CREATE TABLE candidate (name_key)")
    for name, message in {"text": "not a database", "other": "nor Mailwoman's", "absent": "no such"}.items():
        with pytest.raises(InputError, match=message):
            Gazetteer(tmp_path / name)
