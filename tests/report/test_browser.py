"""Test the HTML pages in a browser."""

import base64
import json
import re

import pytest

from pytest_mailwoman.report import explorer
from tests.support.browser import launch_chromium
from tests.support.custom_check_type import HOW_TO_CODE_BLOCKS, write_custom_check_type
from tests.support.geography import configure_geocoding_project, make_town_predictions, make_town_rows, match_locality
from tests.support.project import make_addresses, make_predictions, match_every_nth
from tests.support.real_data import require_program
from tests.support.relations import configure_relations_project, format_model_reference
from tests.support.spreadsheets import read_csv_rows, write_csv_rows

MARKUP = ['<img src=x onerror="document.title=1">', "</script><script>document.title=1</script>", "{{ 7 }} &lt;"]
HEBREW = {"street": "רחוב הרצל", "house_number": "12", "locality": "חיפה", "postcode": "33033"}


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with launch_chromium(require_program("chromium"), tmp_path_factory.mktemp("profile")) as browser_tab:
        yield browser_tab


def generate_report(project):
    project.run()
    return project.path / "mw-report" / "report.html"


def get_house_number(row):
    return int(row["components"]["house_number"])


@pytest.fixture
def edge_case_page(project):
    labels = [{"venue": venue, "locality": "Ålesund", "postcode": "9008"} for venue in MARKUP]
    labels += [{"venue": "𠮷\u202e野家", "locality": "東京都", "postcode": "100"}, HEBREW]
    edge_cases = [
        {"raw": " ".join(components.values()), "country": "NO", "components": components} for components in labels
    ]
    project.rows(
        make_addresses() + edge_cases,
        is_candidate_incorrect=lambda row: row in edge_cases,
        is_baseline_incorrect=lambda row: False,
    )
    project.write_spec(f"accepted_losses: {{'country::NO': '{MARKUP[0]}'}}", name=f"'{MARKUP[1]}'")
    return generate_report(project)


@pytest.fixture
def page(project):
    """Generate a report where the candidate fails every 2nd NO row and 10th US row, and the baseline every 5th row."""
    rows = [
        row | {"id": f"{row['country']}-{get_house_number(row)}", "source": "ab"[get_house_number(row) > 30]}
        for row in make_addresses()
    ]
    rows = [
        row | {"tasks": ["low"] if get_house_number(row) <= 10 else [], "adversarial": row["id"] == "NO-98"}
        for row in rows
    ]
    project.rows(rows, is_candidate_incorrect=lambda row: match_every_nth(2, "NO")(row) or match_every_nth(10)(row))
    return generate_report(project)


def make_row_ids(country, predicate):
    return {f"{country}-{house}" for house in range(1, 101) if predicate(house)}


def get_row_count_text(tab, explorer_id="addresses"):
    return tab.evaluate_js(f"document.querySelector('[data-id={explorer_id}] .tally b').textContent")


def get_texts(tab, selector):
    return tab.evaluate_js(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")


def collect_listed_ids(tab):
    """Return the row ids from every page of the list."""
    row_ids = get_texts(tab, "#addresses .id")
    while not tab.evaluate_js("document.querySelector('#addresses .next').disabled"):
        tab.click("#addresses .next")
        row_ids += get_texts(tab, "#addresses .id")
    assert len(row_ids) == len(set(row_ids))
    return set(row_ids)


def select_filters(tab, **values):
    for name, value in values.items():
        select = f"document.querySelector('select[name={name}]')"
        tab.evaluate_js(f"{select}.value = {json.dumps(value)}; {select}.dispatchEvent(new Event('change'))")


def find_mismatched_links(tab):
    """Click every link into a list, and return those whose row count differs from the list's, or whose list is hidden."""
    links = tab.evaluate_js("""[...document.querySelectorAll("a[href*='?']")].map((link) => {
        link.click();
        const status = document.activeElement;
        return [link.hash, link.title || link.textContent, status.firstChild.textContent, status.offsetHeight > 0];
    })""")
    assert links
    return [link for link in links if link[1].split()[0] != link[2].split()[0] or not link[3]]


def test_page_escapes_markup_and_loads_no_resources(tab, edge_case_page):
    tab.open_page(edge_case_page)
    text = tab.evaluate_js("document.querySelector('#addresses').innerText")
    assert all(markup in text for markup in MARKUP)
    assert tab.evaluate_js("[document.title, document.images.length, document.scripts.length]") == [
        "INSUFFICIENT EVIDENCE: new.jsonl",
        0,
        1,
    ]
    assert [event["request"]["url"] for event in tab.get_events("Network.requestWillBeSent")] == [
        edge_case_page.as_uri()
    ]
    assert tab.get_events("Log.entryAdded", "Runtime.exceptionThrown") == []

    tab.open_page(edge_case_page, view="addresses?country=<img src=x>&page=-1")
    assert (get_row_count_text(tab), tab.evaluate_js("document.images.length")) == ("0 of 5 rows", 0)
    tab.evaluate_js("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert tab.evaluate_js("window.ran") is None


def test_search_matches_whole_words_of_address(tab, edge_case_page):
    tab.open_page(edge_case_page)
    expected_counts = {
        "ALESUND": 3,
        "alesund img": 1,
        "ales": 0,
        "ales*": 3,
        "*sund": 3,
        "lost": 0,
        "postcode": 0,
        "{{": 1,
        "東京": 1,
    }
    for query, expected_count in expected_counts.items():
        tab.evaluate_js("document.querySelector('input').focus(); document.activeElement.select()")
        tab.send_command("Input.insertText", text=query)
        assert get_row_count_text(tab) == f"{expected_count} of 5 rows"
    assert get_texts(tab, "#addresses dd:first-of-type mark") == ["𠮷\\u202e野家", "東京都", "100"]
    assert get_texts(tab, "#addresses mark.differs") == ["100"]


def test_page_supports_rtl_narrow_viewport_dark_scheme_and_print(tab, edge_case_page):
    tab.open_page(edge_case_page, view="addresses?q=חיפה", width=360, scheme="dark")
    assert tab.evaluate_js("document.documentElement.scrollWidth") == 360
    street, house, locality = tab.evaluate_js(
        "[...document.querySelector('#addresses dd:last-child .address').children]"
        ".map((mark) => mark.getBoundingClientRect().left)"
    )
    assert street > house > locality
    background_script = "getComputedStyle(document.body).backgroundColor"
    assert tab.evaluate_js(background_script) != "rgb(255, 255, 255)"
    tab.open_page(edge_case_page, scheme="dark", media="print")
    assert tab.evaluate_js(background_script) == "rgb(255, 255, 255)"


def test_header_lists_blocking_checks_and_links_to_their_rows(tab, page):
    tab.open_page(page)
    assert get_texts(tab, ".first li b") == ["country::NO", "overall::improvement"]
    assert tab.evaluate_js("document.querySelector('header').getBoundingClientRect().bottom < innerHeight")
    tab.click(".first a")
    assert collect_listed_ids(tab) == make_row_ids("NO", lambda house: house % 2 == 0 and house != 98)
    tab.click("#causes .size a")
    assert collect_listed_ids(tab) == make_row_ids("NO", lambda house: house % 2 == 0 and house != 98)
    tab.click("a[href$='check=overall::improvement&outcome=lost']")
    assert collect_listed_ids(tab) == make_row_ids("NO", lambda house: house % 2 == 0 and house % 5 and house != 98)
    assert find_mismatched_links(tab) == []


def test_filters_match_exactly_and_count_rows_per_option(tab, page):
    tab.open_page(page)
    assert get_texts(tab, "select[name=country] option") == ["All", "NO (60)", "US (20)"]
    select_filters(tab, outcome="won", country="US")
    assert collect_listed_ids(tab) == make_row_ids("US", lambda house: house % 10 == 5)
    assert get_texts(tab, "select[name=country] option") == ["All", "NO (10)", "US (10)"]
    assert get_texts(tab, "select[name=source] option") == ["All", "a (3)", "b (7)"]
    select_filters(tab, outcome="", country="", task="low", tag="postcode", source="a")
    assert collect_listed_ids(tab) == {"US-5", "US-10", *(f"NO-{house}" for house in (2, 4, 5, 6, 8, 10))}
    tab.click(".clear-all")
    assert get_row_count_text(tab) == "80 rows" and len(collect_listed_ids(tab)) == 80


def test_explorer_supports_keyboard_reload_and_back_navigation(tab, page):
    tab.open_page(page)
    tab.press_keys("Tab", "Enter")
    assert get_row_count_text(tab) == "49 of 80 rows"
    assert tab.evaluate_js("document.activeElement.className") == "tally" and tab.evaluate_js("scrollY") > 0
    tab.evaluate_js("document.querySelector('select[name=source]').focus()")
    tab.press_keys("ArrowDown", "ArrowDown")
    tab.press_keys(*["Tab"] * 20, until="document.activeElement.matches('.next')")
    tab.press_keys("Enter")
    row_ids = get_texts(tab, "#addresses .id")
    assert (get_row_count_text(tab), len(row_ids)) == ("34 of 80 rows", 14)

    tab.load_page("Page.reload")
    assert (get_row_count_text(tab), get_texts(tab, "#addresses .id")) == ("34 of 80 rows", row_ids)
    assert tab.evaluate_js("document.querySelector('select[name=source]').value") == "b"
    for expected in ("34 of 80 rows", "15 of 80 rows", "49 of 80 rows", "80 rows"):
        tab.evaluate_js(
            "new Promise((resolve) => { addEventListener('hashchange', resolve); history.back() }).then(() => 0)"
        )
        assert get_row_count_text(tab) == expected


def test_print_includes_all_filtered_rows(tab, page):
    def print_to_pdf():
        tab.evaluate_js(
            "addEventListener('beforeprint', () => (window.printed = document.querySelectorAll('#addresses .id').length))"
        )
        pdf = base64.b64decode(tab.send_command("Page.printToPDF")["data"])
        return tab.evaluate_js("printed"), len(re.findall(rb"/Type /Page\b", pdf))

    tab.open_page(page, view="addresses?country=NO")
    row_count, page_count = print_to_pdf()
    assert (row_count, len(get_texts(tab, "#addresses .id"))) == (60, 20)
    tab.evaluate_js("window.print = () => {}")
    tab.click(".print")
    tab.send_command("Emulation.setEmulatedMedia", media="print")
    text = tab.evaluate_js("document.body.innerText")
    assert "FAIL: not approved" in text and "60 of 80 rows · NO" in text and "Evidence" not in text
    assert print_to_pdf() < (60, page_count)


def test_explorer_reports_and_counts_rows_omitted_over_limit(tab, project, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_EXPLORER_ROWS", 90)
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(2))
    tab.open_page(generate_report(project), view="addresses?outcome=won")
    assert "holds 90 of the 120 rows. It leaves out 10 won, 20 agree against label," in tab.evaluate_js(
        "document.body.innerText"
    )
    assert get_texts(tab, ".tally") == ["20 of 120 rows · won · the page has no room for 10 of them"]


def test_header_lists_unaccepted_losses_on_pass(tab, project):
    rows = make_addresses(countries=("US", "NO", "SE", "DK"))
    project.rows(rows, is_candidate_incorrect=lambda row: row["country"] in ("SE", "DK") and match_every_nth(4)(row))
    project.write_spec("accepted_losses: {'country::DK': Few users}")
    tab.open_page(generate_report(project))
    assert get_texts(tab, "h1, .first li b") == ["PASS: approved", "country::SE"]
    assert get_texts(tab, ".first a") == ["20 lost", "20 rows"]


def test_geocoding_claim_links_to_misses_with_empty_results_first(tab, project):
    rows = make_town_rows()
    configure_geocoding_project(
        project, "claims: {vermont: {within_km: 10, minimum: 0.9}}", "relations: {lowercase: {minimum: 0.9}}", rows=rows
    )
    lowered = [row | {"raw": row["raw"].lower()} for row in rows]
    empty_predictions = [{"raw": row["raw"], "spans": []} for row in (rows[0], *lowered)]
    project.write_jsonl("old.jsonl", make_town_predictions(rows + lowered))
    project.write_jsonl("new.jsonl", empty_predictions + make_town_predictions(rows[1:], match_locality("Birchby")))
    tab.open_page(generate_report(project), width=360)
    assert get_texts(tab, "#geocoding figure + .scroll tr:nth-child(2) td")[1:3] == [rows[0]["raw"], "no answer"]
    tab.click("#checks a[href*=geocode]")
    first, second, *_ = get_texts(tab, "#geocoding dd:last-child .remark")
    assert first == "→ no answer" and re.fullmatch(r"→ Birchby, New Jersey, \d+ km off", second)
    tab.click("#checks a[href*=lowercase]")
    assert get_texts(tab, "#geocoding li:last-child .remark")[1] == "→ no answer"
    assert find_mismatched_links(tab) == []
    assert tab.evaluate_js("document.documentElement.scrollWidth") == 360


def test_relation_and_custom_check_link_to_missed_rows(tab, project):
    write_custom_check_type(project, towns=["Nowhere"])
    configure_relations_project(project, "metamorphic: {lowercase: {minimum: 0.9}}\n" + HOW_TO_CODE_BLOCKS["yaml"])
    project.candidate = format_model_reference("parse_case_sensitive")
    checks = project.run().checks
    tab.open_page(project.path / "mw-report" / "report.html")
    violation_count, row_count = checks["inv::lowercase"]["details"]["new"], checks["towns::known"]["rows"]
    assert get_texts(tab, ".first a.whole") == [f"{violation_count} wrong", f"{row_count} wrong"]
    assert not tab.evaluate_js("document.querySelector('#addresses')")  # every parse is exact
    tab.click("#metamorphic td a")
    original, rewritten = get_texts(tab, "#metamorphic li:first-child .address")
    assert original != rewritten == original.lower()
    assert find_mismatched_links(tab) == []


def test_task_with_tags_links_only_to_rows_with_errors_on_those_tags(tab, project):
    rows = make_addresses()
    project.rows(rows, is_baseline_incorrect=lambda row: False)
    predictions = make_predictions(rows, match_every_nth(4))
    for prediction in predictions[:10]:
        del prediction["components"]["street"]
    project.write_jsonl("new.jsonl", predictions)
    project.write_spec("tasks: {streets: {select: {country: US}, tags: [street], minimum: 0.99}}")
    tab.open_page(generate_report(project))
    tab.click("#checks a[href*='task::streets']")
    addresses = get_texts(tab, "#other-standards dd:first-of-type")
    assert sorted(addresses) == sorted(row["raw"] for row in rows[:10])
    assert find_mismatched_links(tab) == []


def test_diff_page_lists_changes_and_annotated_outcomes(tab, project, mw_eval):
    rows = make_addresses(200)
    project.write_jsonl("rows.jsonl", rows)
    project.write_jsonl("old.jsonl", make_predictions(rows, lambda row: row["country"] == "NO"))
    renamed = [
        {("venue" if tag == "street" else tag): value for tag, value in row["components"].items()} for row in rows
    ]
    project.write_jsonl(
        "new.jsonl", [{"raw": row["raw"], "components": parts} for row, parts in zip(rows, renamed, strict=True)]
    )
    mw_eval("diff", "old.jsonl", "new.jsonl", "rows.jsonl")
    tab.open_page(project.path / "mw-diff" / "diff.html", width=360)
    assert get_row_count_text(tab, "changes") == "400 rows"
    assert get_texts(tab, "select[name=change] option") == ["All", "postcode added (200)", "street → venue (400)"]
    select_filters(tab, change="postcode added")
    assert get_texts(tab, "#changes li:first-child mark.differs") == ["Millbga Lane", "Millbga Lane", "5003"]
    assert find_mismatched_links(tab) == []
    assert tab.evaluate_js("document.documentElement.scrollWidth") == 360

    spreadsheet = next((project.path / "mw-diff").glob("*.csv"))
    first, second, *_ = read_csv_rows(spreadsheet)
    write_csv_rows(spreadsheet, [first | {"right": "new"}, second | {"right": "old"}])
    mw_eval("diff", "old.jsonl", "new.jsonl", "rows.jsonl", "--marked", spreadsheet)
    tab.open_page(project.path / "mw-diff" / "diff.html", view="changes?outcome=worse")
    assert get_texts(tab, "select[name=outcome] option") == ["All", "worse (1)", "better (1)", "not marked (398)"]
    assert get_texts(tab, "#changes .id, #changes dd:last-child") == ["#2", second["address"]]
