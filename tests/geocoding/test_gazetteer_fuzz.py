"""A corrupt source or gazetteer must yield places or raise `InputError`, never any other exception."""

import io
import json
import zipfile
from contextlib import suppress

import pytest
import shapefile
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.sources import FeatureDefaults, read_gazetteer_source
from tests.support.geography import (
    make_gazetteer_entries,
    make_geojson_feature,
    make_resolver,
    make_square_ring,
    resolve_components,
)

EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.binary(max_size=3) | st.sampled_from([b"-", b"9e999", b"null", b"[]", b'""', b"\t"])),
    min_size=1,
    max_size=3,
)


def apply_edits(data, edits):
    for fraction, patch in edits:
        offset = int(fraction * len(data))
        data = data[:offset] + patch + data[offset + max(len(patch), 1) :]
    return data


def make_shapefile_members():
    parts = {suffix: io.BytesIO() for suffix in ("shp", "shx", "dbf")}
    with shapefile.Writer(**parts) as writer:
        writer.field("NAME", "C", 10)
        writer.poly([make_square_ring(-72, 44, 0.1)[::-1]])
        writer.record("Alderton")
    return {f"towns.{suffix}": stream.getvalue() for suffix, stream in parts.items()}


SHAPEFILE = make_shapefile_members()
TOPOLOGY = {
    "type": "Topology",
    "transform": {"scale": [0.1, 0.1], "translate": [-72, 44]},
    "arcs": [[[0, 0], [1, 0], [0, 1], [-1, -1]]],
    "objects": {"towns": {"type": "GeometryCollection", "geometries": [{"type": "Polygon", "arcs": [[0]], "properties": {"name": "Alderton"}}]}},
}  # fmt: skip
SOURCES = {
    "towns.geojson": json.dumps(
        make_geojson_feature("Polygon", [make_square_ring(-72, 44, 0.1)], name="Alderton", population=700)
    ).encode(),
    "towns.topojson": json.dumps(TOPOLOGY).encode(),
    "US.txt": b"1\tAlderton\tAlderton\t\t44\t-72\tP\tPPL\tUS\t\tVT\t\t\t\t700\t\t\t\t2020-01-01\n",
    "towns.shp": SHAPEFILE["towns.shp"],
    "towns.dbf": SHAPEFILE["towns.dbf"],
}


def build_from_source(name, data, directory):
    with zipfile.ZipFile(directory / "source.zip", "w") as archive:
        for member, content in ((SHAPEFILE if name in SHAPEFILE else {}) | {name: data}).items():
            archive.writestr(member, content)
    entries = read_gazetteer_source(str(directory / "source.zip"), FeatureDefaults(country="US"))
    return build_gazetteer(entries, directory / "built.sqlite")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize("name", SOURCES)
def test_build_reads_unmodified_source(directory, name):
    """The control for the fuzz test below, which alone would pass if every source were rejected."""
    assert build_from_source(name, SOURCES[name], directory).localities == 1


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.filterwarnings("ignore:::shapefile")
@given(edits=EDITS)
def test_corrupt_source_builds_or_raises_input_error(directory, name, edits):
    with suppress(InputError):
        assert build_from_source(name, apply_edits(SOURCES[name], edits), directory).localities <= 1


@pytest.fixture(scope="module")
def gazetteer_path(directory):
    build_gazetteer(make_gazetteer_entries(), directory / "valid.sqlite")
    return directory / "valid.sqlite"


def resolve_alderton(data, directory):
    """Open `data` as a gazetteer, resolve Alderton and load its polygon. Return the place, if any."""
    (directory / "fuzzed.sqlite").write_bytes(data)
    resolver = make_resolver(directory / "fuzzed.sqlite")
    if place := resolve_components(resolver, locality="Alderton", region="VT"):
        resolver.gazetteer.load_polygons([place.id])
    return place


@given(edits=EDITS)
@example(edits=[(0.0625, b"\x80")])
@example(edits=[(0.759765625, b"\x01")])
def test_corrupt_gazetteer_resolves_or_raises_input_error(directory, gazetteer_path, edits):
    data = gazetteer_path.read_bytes()
    control = resolve_alderton(data, directory)  # without this, rejecting every gazetteer would pass
    assert (control.label, control.point) == ("Alderton, Vermont", (44, -72))

    offsets = [offset for offset, byte in enumerate(data) if byte]  # most of a small database is zeros
    nonzero_edits = [
        (offsets[int(fraction * (len(offsets) - 1))] / len(data), patch or b"\0") for fraction, patch in edits
    ]
    with suppress(InputError):
        if place := resolve_alderton(apply_edits(data, nonzero_edits), directory):
            assert abs(place.point.lat) <= 90 and abs(place.point.lon) <= 180
