import gzip
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from pytest_mailwoman.collection.manifest import read_manifest
from pytest_mailwoman.registers import draw
from tests.support import real_data
from tests.support.project import make_addresses
from tests.support.registers import DRAW_OPTIONS_BY_REGISTER, REGISTER_COUNTRIES


def make_name(number):
    return "".join("bcdfghklmn"[int(digit)] + "a" for digit in f"{number:03}").title()


def make_town_records(town_index, street_count, region="VT", house_count=3):
    return [
        (house, f"{make_name(street)} Road", f"{make_name(town_index)}ton", region, 10_000 + town_index)
        for street in range(street_count)
        for house in range(1, house_count + 1)
    ]


RECORDS = [record for number in range(30) for record in make_town_records(number, 10)]


@pytest.fixture
def small_reservoir(monkeypatch):
    """Shrink the reservoir, so that a small register overflows it as a real one does."""
    monkeypatch.setattr(draw, "_MIN_RESERVOIR_SIZE", 10)


def get_streets(drawn):
    return [(row.stated("street").lower(), row.stated("locality").lower()) for row in drawn.rows]


@pytest.mark.usefixtures("small_reservoir")
def test_draw_depends_on_seed_but_not_record_order(run_draw, write_register):
    options = "--country", "US", "--per-country", 25
    first = run_draw(write_register(RECORDS), *options)
    shuffled = write_register(Random(1).sample(RECORDS, len(RECORDS)) + RECORDS[:50])
    assert run_draw(shuffled, *options).content == first.content
    assert len(set(get_streets(run_draw(shuffled, *options, "--seed", 1))) & set(get_streets(first))) < 10
    assert 220 <= int(re.search(r"US +25 +0 +about (\d+)", first.stdout)[1]) <= 330


def test_draw_keeps_one_address_per_street_across_spellings(run_draw, write_register):
    records = [
        (1, "Lindenstraße", "München", "", 80331),
        (2, "LINDENSTR.", "Muenchen", "", 80333),
        (3, "Lindenstrasse", "München-Altstadt", "", 80331),
        (4, "Lindenstraße", "Fürth", "", 90762),
    ]
    for seed in range(8):
        rows = run_draw(write_register(records), "--country", "DE", "--seed", seed).rows
        assert sorted(row.stated("house_number") == "4" for row in rows) == [False, True]


def test_each_successive_draw_gives_capital_its_share_of_streets(run_draw, write_register, mw_eval):
    towns = (record for number in range(1, 101) for record in make_town_records(number, 4, "NH", house_count=3))
    arguments = [write_register([*make_town_records(0, 600, house_count=1), *towns]), "--country=US"]
    for _ in range(3):
        drawn = run_draw(*arguments, "--per-country", 300)
        assert 160 <= Counter(locality for _, locality in get_streets(drawn))["bababaton"] <= 200
        arguments += ["--exclude", drawn.directory]
    assert mw_eval("collection", "check", drawn.directory).ret == 0


@pytest.mark.usefixtures("small_reservoir")
def test_successive_draws_with_exclusions_exhaust_register(run_draw, write_register, mw_eval, tmp_path):
    arguments = [write_register(RECORDS), "--country", "US", "--per-country", 60]
    draws = []
    for _ in range(5):
        draws.append(run_draw(*arguments))
        arguments += ["--exclude", draws[-1].directory]
    assert len({street for drawn in draws for street in get_streets(drawn)}) == 300
    assert re.search(r"US +60 +120 +120\n", draws[2].stdout) and re.search(r"US +60 +240 +0\n", draws[4].stdout)
    assert mw_eval("collection", "check", *(drawn.directory for drawn in draws)).ret == 0
    assert "every group is excluded" in mw_eval("collection", "draw", *arguments, "--out", tmp_path / "none").err


def test_exclude_covers_explicit_groups_and_selection_set(run_draw, write_register, mw_eval, tmp_path):
    row = '{{"raw": "9 {0} Rd, Bababaton", "country": "US", "group": "{0}", "components": {{"house_number": "9", "street": "{0} Rd", "locality": "Bababaton"}}}}\n'
    (tmp_path / "old.jsonl").write_text("".join(row.format(make_name(street)) for street in range(4)))
    assert (
        mw_eval("collection", "split", tmp_path / "old.jsonl", "--selection", 0.5, "--out", tmp_path / "old").ret == 0
    )
    drawn = run_draw(write_register(make_town_records(0, 5)), "--country", "US", "--exclude", tmp_path / "old")
    assert get_streets(drawn) == [(f"{make_name(4).lower()} road", "bababaton")]


def test_exclude_spec_covers_streets_in_ledger(run_draw, write_register, project):
    evaluated = [record for number in range(5) for record in make_town_records(number, 10)]
    drawn = run_draw(write_register(evaluated), "--country", "DE")
    project.rows(
        [{"raw": row.raw, "country": "DE", "components": row.gold.components(row.raw)} for row in drawn.rows],
        is_baseline_incorrect=lambda row: True,
    )
    project.write_spec(
        text="format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncollection: rows.jsonl\ncountries: {DE: {minimum: 0.5}}"
    )
    assert project.run().checks["country::DE"]["groups"] == 50
    project.rows(make_addresses())  # now only the ledger identifies those rows
    other_postcodes = [(house + 10, *fields, postcode + 500) for house, *fields, postcode in evaluated]
    path = write_register([*evaluated, *other_postcodes, *make_town_records(9, 7)])
    redrawn = run_draw(path, "--country", "DE", "--exclude", "spec.yaml")
    assert re.search(r"DE +7 +50 +0\n", redrawn.stdout)


@pytest.mark.usefixtures("small_reservoir")
def test_exclude_spec_covers_audited_corpus(run_draw, write_register, project, mw_eval):
    corpus = [
        {"raw": f"99 {street}, {town}", "components": {"road": street, "city": town}}
        for _, street, town, *_ in RECORDS
        if street != f"{make_name(0)} Road"
    ]
    project.write_jsonl("corpus/a.jsonl", corpus[:100])
    mw_eval("collection", "audit", "rows.jsonl", "corpus", "--corpus-labels=libpostal")
    project.write_jsonl("corpus/b.jsonl", corpus[100:])
    project.write_spec(collection="{path: rows.jsonl, audit: audit.json}")
    arguments = write_register(RECORDS), "--country", "US", "--per-country", 20, "--exclude", "spec.yaml"
    assert [street for street, _ in get_streets(run_draw(*arguments))] == [f"{make_name(0).lower()} road"] * 20
    shutil.rmtree("corpus")
    assert "cannot be reached at corpus, so its addresses were not excluded" in run_draw(*arguments).stdout


def test_sampling_summary_counts_every_record(run_draw, write_register):
    unusable = [
        ("", "Elm Road", "Stowe", "", ""),
        (1, "", "Stowe", "", ""),
        (1, "Elm Road", "02", "", ""),
        (1, 2, 3, 4, 5, 6),
    ]
    stdout = run_draw(
        write_register([*make_town_records(0, 5), *unusable]), "--country", "US", "--per-country", 4
    ).stdout
    assert "Read 19 records:" in stdout
    assert [int(count) for count in re.findall(r"^ +(\d+) ", stdout, re.MULTILINE)] == [4, 11, 1, 1, 1, 1]
    assert re.search(r"1 with no house number \(first at .*register.csv:17\)", stdout)


def test_draw_from_collection_keeps_rows_and_source_metadata(run_draw):
    source = real_data.REPOSITORY_ROOT / "golden/v2/selection"
    drawn = run_draw(source, "--country", "DE,IS", "--per-country", 30)
    assert Counter(row.country for row in drawn.rows) == {"DE": 30, "IS": 30}
    for country in ("de", "is"):
        assert set(drawn.content[f"{country}.jsonl"].splitlines()) < set(
            (source / f"{country}.jsonl").read_bytes().splitlines()
        )
    assert read_manifest(drawn.directory)[0].sources["de-stations"] == read_manifest(source)[0].sources["de-stations"]


def test_draw_refuses_nonempty_output_directory(write_register, mw_eval, tmp_path):
    result = mw_eval("collection", "draw", write_register(RECORDS), "--country", "US", "--out", tmp_path)
    assert result.ret == 4 and (tmp_path / "register.csv").exists()


@pytest.mark.real
@pytest.mark.usefixtures("small_reservoir")
def test_draw_from_real_registers_passes_collection_check(run_draw, mw_eval):
    countries = Counter()
    for path, options in DRAW_OPTIONS_BY_REGISTER.items():
        if not path.startswith(("eu-cordis", "osm-veggie", "openbrewery", "simplegeo", "ca-", "us-")):
            drawn = run_draw(real_data.require_data(f"addresses/{path}"), *options.split(), "--per-country", 40)
            assert mw_eval("collection", "check", drawn.directory).ret == 0, path
            countries.update(row.country for row in drawn.rows)
    assert sum(countries[country] >= 40 for country in REGISTER_COUNTRIES) >= 15


def test_readme_commands_lead_from_register_to_verdict(pytester, mw_eval):
    readme, tutorial = (
        (real_data.REPOSITORY_ROOT / page).read_text(encoding="utf-8")
        for page in ("README.md", "docs/getting-started.md")
    )
    draft_spec = re.search(r"```yaml\n(.*?)```", tutorial, re.DOTALL)[1]
    script = re.search(r"```sh\n(# Draw.*?)```", readme, re.DOTALL)[1].replace("step-*", "step-03")
    lines = [
        f"{street + 1};;Rue {make_name(street)};{10_000 + town};{make_name(town)}ville\n"
        for town in range(50)
        for street in range(50)
    ]
    Path("adresses-01.csv.gz").write_bytes(
        gzip.compress("".join(["numero;rep;nom_voie;code_postal;nom_commune\n", *lines]).encode())
    )
    Path("draft.yaml").write_text(draft_spec.replace("examples/", f"{real_data.REPOSITORY_ROOT}/examples/"))
    shutil.copytree(real_data.REPOSITORY_ROOT / "examples/models/newer", "run/step-03")
    *setup_commands, gate_command, verify_command = (
        line.split() for line in script.splitlines() if not line.startswith("#")
    )
    assert len(setup_commands) == 4
    for _, *arguments in setup_commands:
        is_redirected = arguments[-2] == ">"
        result = mw_eval(*(arguments[:-2] if is_redirected else arguments))
        assert result.ret == 0, result
        if is_redirected:
            Path(arguments[-1]).write_text(result.out)
    exit_code = pytester.runpytest_inprocess(*gate_command[1:]).ret
    assert exit_code in (0, 1) and mw_eval(*verify_command[1:]).ret == exit_code
    checks = json.loads(Path("mw-report/verdict.json").read_bytes())["checks"]
    assert {check["id"]: check["groups"] for check in checks}["country::FR"] == 2_000
