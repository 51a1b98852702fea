import pytest

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS, IGNORE_TAG, OTHER_TAG, load_label_map
from pytest_mailwoman.address.spans import TAGS
from pytest_mailwoman.base.errors import InputError


@pytest.mark.parametrize("name", BUILTIN_LABEL_MAPS)
def test_builtin_label_maps_contain_only_valid_tags(name, tmp_path):
    assert set(load_label_map(name.upper(), tmp_path).values()) <= TAGS | {OTHER_TAG, IGNORE_TAG}


def test_every_usaddress_label_is_mapped():
    usaddress = pytest.importorskip("usaddress")
    assert {label.lower() for label in usaddress.LABELS} <= BUILTIN_LABEL_MAPS["usaddress"].keys()


def test_load_label_map_ignores_case_in_file(tmp_path):
    (tmp_path / "map.yaml").write_text("Strasse: Street\nNotes: ignore\n")
    assert load_label_map("map.yaml", tmp_path) == {"strasse": "street", "notes": IGNORE_TAG}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("libpostl", "", "Did you mean 'libpostal'"),
        ("map.yaml", "a: street\nb: stret\n", "map.yaml:2: unknown tag 'stret'. Did you mean 'street'"),
        ("map.yaml", "a: street\nb:\n", "map.yaml:2: 'b' has no tag"),
        ("map.yaml", "- street\n", "`label: tag` lines"),
    ],
)
def test_load_label_map_error_names_cause(name, text, message, tmp_path):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_label_map(name, tmp_path)
