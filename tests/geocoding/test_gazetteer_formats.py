"""Gazetteers and their sources in the formats that their publishers use."""

import json
import sqlite3
from contextlib import closing

import pytest
import shapefile

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver
from pytest_mailwoman.geocoding.sources import FeatureDefaults, read_gazetteer_source
from tests.support.geography import (
    configure_geocoding_project,
    make_gazetteer_entries,
    make_geojson_feature,
    make_resolver,
    resolve_components,
    write_geojson,
)


@pytest.mark.parametrize("hierarchy", [{"region_id": 2, "macroregion_id": 1}, {"region_id": 2}])
def test_locality_belongs_to_its_macroregion(tmp_path, hierarchy):
    def make_wof_feature(id, name, placetype, coordinates, **ancestor_ids):
        fields = {"id": id, "name": name, "placetype": placetype, "country": "ES", "hierarchy": [ancestor_ids]}
        return make_geojson_feature("Point", coordinates, **{f"wof:{key}": value for key, value in fields.items()})

    source = write_geojson(
        tmp_path / "es.geojson",
        make_wof_feature(1, "Andalucía", "macroregion", [-4.6, 37.5], macroregion_id=1),
        make_wof_feature(2, "Zalmería", "region", [-2.3, 37.2], macroregion_id=1, region_id=2),
        make_wof_feature(3, "Níjar", "locality", [-2.2, 36.97], **hierarchy),
    )
    resolver = make_resolver(tmp_path / "es.sqlite", read_gazetteer_source(str(source), FeatureDefaults()))
    for region in ("Andalucía", "Andalusia", "Zalmería"):
        assert resolve_components(resolver, "ES", locality="Níjar", region=region).label == "Níjar, Zalmería"
    assert resolve_components(resolver, "ES", region="Zalmería").matches_region("Andalucía", "ES")


def write_postcode_database(path, *postcodes, extra_sql=""):
    with closing(sqlite3.connect(path)) as database:
        database.execute(
            "CREATE TABLE spr (id, name, country, latitude, longitude, placetype, is_current, is_deprecated)"
        )
        database.executemany("INSERT INTO spr VALUES (?, ?, ?, ?, ?, 'postalcode', -1, 0)", postcodes)
        database.executescript(extra_sql)
    return path


def test_gazetteer_reads_separate_postcode_databases(tmp_path):
    build_gazetteer(make_gazetteer_entries(), admin_path := tmp_path / "admin.db")
    with closing(sqlite3.connect(admin_path)) as database:
        [(vermont_id,)] = database.execute("SELECT id FROM spr WHERE name = 'Vermont'")
    ancestors_sql = f"CREATE TABLE ancestors (id, ancestor_id, ancestor_placetype); INSERT INTO ancestors VALUES (3, {vermont_id}, 'region')"
    us_path = write_postcode_database(
        tmp_path / "us.db",
        (3, "05999", "US", 44.01, -72),
        (4, "05998", "US", 44.9, -72),
        (5, "05997", "US", 0, 0),
        extra_sql=ancestors_sql,
    )
    international_path = write_postcode_database(
        tmp_path / "intl.db", (3, "1187 LM", "NL", 52.3, 4.8), (4, "05999", "FR", 44.5, 6)
    )
    resolver = EmbeddedResolver("admin", Gazetteer(admin_path, postcode_paths=[us_path, international_path]))
    town = resolve_components(resolver, locality="Alderton", postcode="05999-1234")
    places = [
        resolve_components(resolver, postcode="05999"),
        resolve_components(resolver, "NL", postcode="1187lm"),
        town,
    ]
    assert [place.label for place in places] == ["05999, Vermont", "1187 LM", "Alderton, Vermont"]
    assert len({place.id for place in places}) == 3
    assert resolve_components(resolver, locality="Alderton", region="Nowhere", postcode="05997").kind == "locality"
    assert resolve_components(resolver, region="VT", postcode="05998").point == (44.9, -72)
    with pytest.raises(InputError, match=r"admin\.db: the database has no `spr` table with postcodes"):
        Gazetteer(admin_path, postcode_paths=[admin_path])


def test_verify_fails_after_postcode_database_changes(project, mw_eval):
    configure_geocoding_project(project, resolver="{source: places.sqlite, postcodes: codes.db}")
    postcodes_path = write_postcode_database(project.path / "codes.db", (1, "05999", "US", 44.01, -72))
    run = project.run()
    assert (run.ret, "geocoding: codes.db" in run.verdict["files"]) == (0, True), json.dumps(run.verdict)
    postcodes_path.unlink()
    write_postcode_database(postcodes_path, (1, "05999", "US", 39, -72))
    output = mw_eval("verify", "mw-report", "--spec", "spec.yaml", "--candidate", "new.jsonl")
    assert (output.ret, "codes.db" in output.out + output.err) == (1, True)


@pytest.mark.parametrize(
    ("cpg", "driver", "encoding", "name"),
    [
        *((cpg, 0, "latin-1", "Tromsø") for cpg in ("88591", "8859-1", "ISO 88591\r\n", "ISO-8859-1")),
        *((cpg, 0x57, "utf-8", "Łódź") for cpg in ("65001", "UTF-8", "\ufeffutf8", "")),
        *((cpg, 0, "cp1252", "Vandœuvre") for cpg in ("ANSI 1252", "1252", "windows-1252")),
        ("885915", 0, "iso8859-15", "Vandœuvre"),
        ("OEM 852", 0, "cp852", "Łódź"),
        ("SJIS", 0, "sjis", "札幌"),
        ("System", 0x57, "cp1252", "Vandœuvre"),
        ("", 0x02, "cp850", "Tromsø"),
        ("", 0xC9, "cp1251", "Тверь"),
        ("", 0, "utf-8", "Тверь"),
    ],
)
def test_shapefile_encoding_comes_from_cpg_or_dbf_header(tmp_path, cpg, driver, encoding, name):
    with shapefile.Writer(tmp_path / "towns", encoding=encoding) as writer:
        writer.field("NAME", "C")
        writer.point(10, 50)
        writer.record(name)
    table = bytearray((tmp_path / "towns.dbf").read_bytes())
    table[29] = driver
    (tmp_path / "towns.dbf").write_bytes(table)
    (tmp_path / "towns.cpg").unlink(missing_ok=True)
    if cpg:
        (tmp_path / "towns.cpg").write_bytes(cpg.encode())
    entries = read_gazetteer_source(str(tmp_path / "towns.shp"), FeatureDefaults(country="DE"))
    assert [entry.name for entry in entries] == [name]
