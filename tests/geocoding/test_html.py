import re

from pytest_mailwoman.geocoding.html import render_geocoding_section
from tests.support.geography import (
    configure_geocoding_project,
    make_town_predictions,
    make_town_rows,
    match_locality,
    run_geocoding_checks,
)

SCRIPT_TAG = "<script>alert(1)</script>"


def test_render_geocoding_section_shows_and_escapes_check_details(project):
    rows = [row | {"raw": f"{row['raw']} {SCRIPT_TAG}"} for row in make_town_rows()]
    configure_geocoding_project(
        project,
        "claims: {vermont: {within_km: 10, max_loss: 0.05}}",
        "held_out: {wyoming: {select: {region: WY}}}",
        f"presets: [{{raw: '{rows[0]['raw']}', country: US, lat: 44, lon: -72}}]",
        "oracle: [vermont, wyoming]",
        rows=rows,
    )
    project.write_jsonl("new.jsonl", make_town_predictions(rows, match_locality("Birchby")))
    html = render_geocoding_section(list(run_geocoding_checks(project).values()))
    assert SCRIPT_TAG not in html and "&lt;script&gt;" in html
    assert not re.search("https?:|style=|nan", html)
    for expected in ("UNTRUSTED", "MET", "75.0% of 100", "Birchby, New Jersey", "Parser: 25 rows", "upper bound"):
        assert expected in html
    assert html.count("<polyline") == 2

    [(x1, y1, x2, y2)] = re.findall(r'class="miss" d="M(\S+) (\S+)L(\S+) (\S+)"', html)
    assert x1 == x2 == "450.0" and 0 < float(y1) < float(y2)  # the same-name town lies due south
