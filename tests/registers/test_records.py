"""Every register file format gives the same address. The records are synthetic."""

import gzip
import json
import zipfile

import pytest

from pytest_mailwoman.collection.manifest import read_manifest

OPENADDRESSES = "LON,LAT,NUMBER,STREET,UNIT,CITY,DISTRICT,REGION,POSTCODE,ID,HASH\n-72.5,44.5,12,Mill Ln,Apt 4,Stowe,,{},05672,,a1\n"
POINT = {"type": "Point", "coordinates": [-72.5, 44.5]}
FIELDS = {"number": "12", "street": "Mill Ln", "unit": "Apt 4", "postcode": "05672"}
FEATURE = {
    "type": "Feature",
    "geometry": POINT,
    "properties": FIELDS | {"city": "Stowe", "district": None, "region": "VT"},
}
OVERTURE = FIELDS | {
    "country": "US",
    "postal_city": "Stowe",
    "address_levels": [{"value": "VT"}, {"value": "Lamoille"}],
}
TAGS = {"housenumber": "12", "street": "Mill Ln", "unit": "Apt 4", "city": "Stowe", "state": "VT", "postcode": "05672"}
OSM = (
    '<osm version="0.6"><node id="1" lat="44.4" lon="-72.4"/><node id="2" lat="44.6" lon="-72.6"/>'
    '<way id="3"><nd ref="1"/><nd ref="2"/><nd ref="1"/>'
    + "".join(f'<tag k="addr:{key}" v="{value}"/>' for key, value in TAGS.items())
    + "</way></osm>"
)
EXPECTED_ADDRESS = ("US", "12", "mill ln", "apt 4", "stowe", "VT", "05672", (44.5, -72.5))


def get_address(drawn):
    (row,) = drawn.rows
    components = [row.stated(tag).lower() for tag in ("house_number", "street", "unit", "locality")]
    return row.country, *components, row.stated("region"), row.stated("postcode"), row.point


@pytest.mark.parametrize(
    ("name", "text", "options", "source"),
    [
        ("a.csv", OPENADDRESSES.format("VT"), "--country us", "openaddresses"),
        ("a.csv.gz", OPENADDRESSES.format("Vermont"), "--country US", "openaddresses"),
        ("a.tsv", "\ufeffA title\r\n\r\n" + OPENADDRESSES.format("VT").replace(",", "\t").lower(), "--country US", "openaddresses"),
        ("a.geojson", f"\n{json.dumps(FEATURE)}\n", "--country US", "openaddresses"),
        ("a.geojson.gz", json.dumps({"type": "FeatureCollection", "features": [FEATURE]}), "--country US", "openaddresses"),
        ("a.json", json.dumps([FEATURE], indent=2), "--country US", "openaddresses"),
        ("a.geojson", json.dumps({"features": [FEATURE | {"properties": OVERTURE}]}, indent=1), "", "overture"),
        ("NAD.txt", "AddNo_Full,StNam_Full,Unit,Inc_Muni,Post_City,State,Zip_Code,Longitude,Latitude\n12,Mill Ln,Apt 4,Stowe,Not stated,VT,5672,-72.5,44.5\n", "", "nad"),
        ("A.OSM", OSM, "--country US", "openstreetmap"),
        ("a.osm.gz", OSM, "--country US", "openstreetmap"),
        ("custom.csv", "Where;Place;State;Zip;Land;Y;X\n12 Mill Ln, Apt 4;Stowe;VT;5672.0;United States;44,5;-72,5\n", "--column line=Where --column locality=place --column country=Land --column lat=Y --column lon=X", "custom"),
    ],
)  # fmt: skip
def test_draw_reads_text_formats(run_draw, tmp_path, name, text, options, source):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    drawn = run_draw(tmp_path / name, *options.split())
    assert get_address(drawn) == EXPECTED_ADDRESS
    assert list(read_manifest(drawn.directory)[0].sources) == [source]


def test_draw_takes_country_and_region_from_archive_path(run_draw, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "Read me")
        archive.writestr("summary/us/vt/lamoille-summary.csv", "count,lon,lat\n")
        archive.writestr("us/vt/lamoille.csv", OPENADDRESSES.format(""))
    drawn = run_draw(tmp_path / "all.zip")
    assert get_address(drawn) == EXPECTED_ADDRESS
    assert "Passed over 2 files" in drawn.stdout


def test_draw_reads_overture_parquet_directory(run_draw, tmp_path):
    import pyarrow.parquet
    import shapely

    (tmp_path / "parts").mkdir()
    table = pyarrow.Table.from_pylist([OVERTURE | {"geometry": shapely.Point(-72.5, 44.5).wkb}])
    pyarrow.parquet.write_table(table, tmp_path / "parts/0.parquet")
    assert get_address(run_draw(tmp_path / "parts")) == EXPECTED_ADDRESS


def test_draw_reads_workbook(run_draw, tmp_path):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.append(["Number", "Street", "Unit", "City", "State", "Zip", "Lat", "Lon"])
    workbook.active.append([12, "Mill Ln", "Apt 4", "Stowe", "VT", 5672, 44.5, -72.5])
    workbook.save(tmp_path / "a.xlsx")
    assert get_address(run_draw(tmp_path / "a.xlsx", "--country", "US")) == EXPECTED_ADDRESS


def test_draw_reads_pbf_with_licence_and_credit(run_draw, tmp_path):
    import osmium

    with osmium.SimpleWriter(tmp_path / "a.osm.pbf") as writer:
        tags = {f"addr:{key}": value for key, value in TAGS.items()}
        writer.add_node(osmium.osm.mutable.Node(id=1, location=(-72.5, 44.5), tags=tags))
    drawn = run_draw(tmp_path / "a.osm.pbf", "--country", "US")
    assert get_address(drawn) == EXPECTED_ADDRESS
    source = read_manifest(drawn.directory)[0].sources["openstreetmap"]
    assert (source.licence, source.credit) == ("ODbL 1.0", "© OpenStreetMap contributors")
    assert source.labelled_by == "From the register's fields."


@pytest.mark.parametrize(
    ("header", "postcode"),
    [("numero;rep;nom_voie;nom_commune;lon;lat;code_postal", "75011"), ("numero;suffixe;voie_nom;commune_nom;long;lat;x", "")],
)  # fmt: skip
def test_draw_reads_french_registers(run_draw, tmp_path, header, postcode):
    rows = "8;bis;Rue Haute;Paris 11e Arrondissement;2.4;48.9;75011\n99999;;Le Bourg;Varey;5;46;01640\n"
    (tmp_path / "a.csv").write_text(f"{header}\n{rows}")
    drawn = run_draw(tmp_path / "a.csv")
    assert get_address(drawn) == ("FR", "8 bis", "rue haute", "", "paris", "", postcode, (48.9, 2.4))
    assert "1 with no house number" in drawn.stdout


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.csv", b"gate,sted\nStorgata 3,Oslo\n", "", "--column street=NAME"),
        ("a.jsonl", b'{"gate": "Storgata 3"}\n', "", "It has gate"),
        ("a.csv", b"street,sted\nStorgata 3,Oslo\n", "--column locality=stedd", "Did you mean 'sted'?"),
        ("a.csv", b"street,city\nStorgata 3,Oslo\n", "--column stret=street", "Did you mean 'street'?"),
        ("a.csv", b"street,city\nStorgata 3,Oslo\n", "", "Give `--country`"),
        ("a.csv", b"street,city\nStorgata 3,Oslo\n", "--country Norway", "write NO"),
        ("a.csv", b"street,city\nStorgata 3,Bod\xf8\n", "", "Give `--encoding`"),
        ("a.csv", b"street,city\n", "--encoding hex", "--encoding"),
        ("a.csv", b'street,city\n"Storgata 3,Oslo\n', "", "a.csv:2: the row cannot be read"),
        ("a.csv", b"street,city\n" + b"x" * (1 << 21), "", "a.csv:2: the line is over the limit"),
        ("a.csv.gz", gzip.compress(b"street,city\n" * 9)[:-9], "", "Check that the file is whole"),
        ("a.zip", b"PK", "", "Check that the file is whole"),
        ("a.geojson", b'{"features": [{', "", "the file is not JSON"),
        ("a.parquet", b"PAR1", "", "cannot be read as Parquet"),
        ("a.osm.pbf", b"nonsense", "", "cannot be read as OpenStreetMap"),
        ("missing.csv", None, "", "missing.csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_draw_reports_invalid_input_and_writes_nothing(mw_eval, tmp_path, name, data, options, message):
    if data:
        (tmp_path / name).write_bytes(data)
    result = mw_eval("collection", "draw", tmp_path / name, *options.split(), "--out", tmp_path / "out")
    assert (result.ret, message in result.err) == (4, True), result.err
    assert {path.name for path in tmp_path.iterdir()} <= {name}
