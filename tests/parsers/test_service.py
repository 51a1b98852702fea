import json
import re
from pathlib import Path

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.http import RequestPolicy
from pytest_mailwoman.parsers import service
from pytest_mailwoman.parsers.models import open_model
from tests.support.fake_services import (
    make_libpostal_drop_in_handler,
    make_libpostal_rest_handler,
    make_libpostal_service_handler,
    make_mailwoman_api_handler,
)
from tests.support.project import make_addresses
from tests.support.server import StubResponse, serve_http

LABELS = {"street": "road", "locality": "city"}


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(service, "_DEFAULT_POLICY", RequestPolicy(initial_backoff=0))


def make_node(tag, value, start, end, *children):
    return {"tag": tag, "value": value, "start": start, "end": end, "confidence": 0.5, "children": children}


def make_tree(*roots):
    return {"components": [], "tree": {"roots": roots}}


def make_components(*pairs):
    return [{"label": label, "value": value} for label, value in pairs]


def parse_with_stub(protocol, response, text, suffix=""):
    make_handler = make_mailwoman_api_handler if protocol == "mailwoman" else make_libpostal_service_handler
    with serve_http(make_handler(lambda _: response)) as (url, requests):
        [parse] = open_model(f"{protocol}+{url}{suffix}").parser.parse([text])
    return parse, requests


def make_handler_for_rows(rows):
    components_by_text = {row["raw"]: row["components"].items() for row in rows}
    return make_libpostal_service_handler(
        lambda text: make_components(
            *((LABELS.get(tag, tag), value.lower()) for tag, value in components_by_text[text])
        )
    )


@pytest.mark.parametrize("suffix", ["", "/", "/v1/parse"])
def test_mailwoman_tree_is_flattened_with_code_point_offsets(suffix):
    text = "🏠 7 𠮷 Ln, Stowe"
    response = make_tree(
        make_node(
            "locality", "Stowe", 12, 17, make_node("street", "𠮷 Ln", 5, 10, make_node("house_number", "7", 3, 4))
        )
    )
    parse, [request] = parse_with_stub("mailwoman", response, text, suffix)
    assert parse.values(text) == [("house_number", "7"), ("street", "𠮷 Ln"), ("locality", "Stowe")]
    assert parse.confidences == (0.5, 0.5, 0.5)
    assert (request.path, request.body) == ("/v1/parse", {"address": text, "input_mode": "fragmented"})


def test_input_mode_is_sent_to_service(project, mw_eval):
    project.write_jsonl("in.jsonl", [{"raw": "Stowe"}, {"raw": " "}])
    with serve_http(lambda _: make_tree()) as (url, requests):
        assert mw_eval("parse", f"mailwoman+{url}", "in.jsonl", "--input-mode", "formatted").ret == 0
    assert [request.body for request in requests] == [{"address": "Stowe", "input_mode": "formatted"}]


def test_libpostal_labels_become_tags():
    text = "7 Mill Ln & Co, Stowe"
    parse, [request] = parse_with_stub("libpostal", make_components(("road", "mill ln"), ("city", "stowe")), text)
    assert parse.by_value and parse.values(text) == [("street", "Mill Ln"), ("locality", "Stowe")]
    assert (request.path, request.query) == ("/parse", {"address": text})


def test_two_roads_without_house_number_are_intersection():
    text, roads = "7 Oak St & Elm St", [("road", "oak st"), ("road", "elm st")]
    intersection, _ = parse_with_stub("libpostal", make_components(*roads), text)
    assert intersection.values(text) == [("intersection_a", "Oak St"), ("intersection_b", "Elm St")]
    numbered, _ = parse_with_stub("libpostal", make_components(("house_number", "7"), *roads), text)
    assert [span.tag for span in numbered.spans] == ["house_number", "street", "street"]


def test_label_map_extends_libpostal_labels(project):
    Path("map.yaml").write_text("suburb: locality\n")
    parse, _ = parse_with_stub("libpostal", make_components(("suburb", "a"), ("road", "b")), "a b", "#labels=map.yaml")
    assert parse.components("a b") == {"locality": "a", "street": "b"}


@pytest.mark.parametrize(
    ("protocol", "response", "reason"),
    [
        ("mailwoman", StubResponse(503), "HTTP 503"),
        ("mailwoman", {"error": "no engine"}, "missing required field `tree`"),
        ("mailwoman", make_components(("city", "stowe")), "cannot be read"),
        ("mailwoman", make_tree(make_node("locality", "Stowe", 2, 7)), "is not at UTF-16 offsets 2 to 7"),
        ("mailwoman", make_tree(make_node("locality", "Stowe", 1, 8)), "is not at UTF-16 offsets 1 to 8"),
        ("libpostal", StubResponse(400), "HTTP 400"),
        ("libpostal", {}, "cannot be read"),
        ("libpostal", make_components(("planet", "stowe")), "unknown tag 'planet'"),
    ],
)
def test_invalid_response_raises_input_error(protocol, response, reason):
    with pytest.raises(InputError, match=f"returned no parse of '🏠 Stowe': .*{reason}"):
        parse_with_stub(protocol, response, "🏠 Stowe")


@pytest.mark.parametrize("url", ["http://me:secret@example.test", "photon+http://example.test?key=secret"])
def test_url_without_known_protocol_is_rejected(url):
    with pytest.raises(InputError, match=r"libpostal\+http://.*mailwoman\+http://") as error_info:
        open_model(url)
    assert "secret" not in str(error_info.value)


def test_failed_request_prevents_verdict_until_resumed(project, monkeypatch):
    healthy_handler = make_handler_for_rows(make_addresses())
    failing_texts = {max(row["raw"] for row in make_addresses())}

    def handle_request(request):
        return StubResponse(500) if request.query["address"] in failing_texts else healthy_handler(request)

    with serve_http(handle_request) as (url, _):
        run = project.run(candidate=f"libpostal+{url}")
        assert (run.ret, run.verdict) == (4, None)
        failing_texts.clear()
        monkeypatch.setenv("MW_RESUME", re.search(r"MW_RESUME=(\w+)", run.stderr.str())[1])
        run = project.run(candidate=f"libpostal+{url}")
    assert (run.ret, "was resumed" in run.verdict["limits"][0]) == (1, True)
    assert {check["outcome"] for check in run.verdict["checks"]} == {"pass"}
    assert "was resumed" in " ".join(run.stdout.str().split())


def test_service_is_verified_by_predictions_and_credentials_are_redacted(project, mw_eval):
    handlers = [make_handler_for_rows(make_addresses())]
    with serve_http(lambda request: handlers[-1](request)) as (url, _):
        model = f"libpostal+{url.replace('//', '//me:secret@')}?key=secret"
        run = project.run(candidate=model)
        verify_arguments = ("verify", "mw-report", "--spec", "spec.yaml", "--candidate", model)
        approved = mw_eval(*verify_arguments)
        handlers.append(lambda _: [])
        replaced = mw_eval(*verify_arguments)
    assert (run.ret, approved.ret, replaced.ret) == (0, 0, 1)
    assert run.verdict["candidate"]["name"] == f"libpostal+{url}"
    file_contents = [path.read_bytes() for path in (run.junit_path, *Path("mw-report").iterdir())]
    assert b"secret" not in b"".join(file_contents)
    assert "secret" not in json.dumps([str(run.stdout), str(run.stderr), approved, replaced])


def parse_as_city(text):
    return make_components(("city", text.lower()))


def make_query_only_handler(parse):
    return lambda request: parse(request.query["query"]) if "query" in request.query else StubResponse(400)


@pytest.mark.parametrize("suffix", ["", "/parse", "/parser"])
@pytest.mark.parametrize(
    "make_handler",
    [
        make_libpostal_service_handler,
        make_libpostal_rest_handler,
        make_libpostal_drop_in_handler,
        make_query_only_handler,
    ],
)
def test_every_libpostal_dialect_is_supported(make_handler, suffix):
    with serve_http(make_handler(parse_as_city)) as (url, requests):
        parser = open_model(f"libpostal+{url}{suffix}").parser
        parser.parse(["Barre"])
        requests.clear()
        [parse] = parser.parse(["Stowe"])
    assert (parse.components("Stowe"), len(requests)) == ({"locality": "Stowe"}, 1)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2º, B", "2º b"),
        ("Smith &amp; Sons", "smith & sons"),
        ("Saint–Denis", "saint-denis"),
        ("Níjar", "ni\u0301jar"),
        ("東京都", "東 京 都"),
    ],
)
def test_value_normalized_by_libpostal_is_aligned(text, value):
    parse, _ = parse_with_stub("libpostal", make_components(("city", value)), text)
    assert (parse.values(text), parse.unplaced) == ([("locality", text)], ())


@pytest.mark.parametrize(
    ("text", "request_count"), [("a" * 1024, 1), ("a" * 1025, 0), ("🏠" * 513, 0)], ids=["fits", "long", "astral"]
)
def test_address_over_mailwoman_length_limit_has_empty_parse(text, request_count):
    parse, requests = parse_with_stub("mailwoman", make_tree(), text)
    assert (parse.is_empty, len(requests)) == (True, request_count)


def test_rate_option_sets_rate_limit(monkeypatch):
    rates = []
    monkeypatch.setattr(
        "pytest_mailwoman.base.http._RateLimiter.acquire_permit", lambda self, rate, _: rates.append(rate)
    )
    _, [request] = parse_with_stub("libpostal", [], "Stowe", "?key=1#rate=2.5#labels=libpostal")
    assert (rates, request.query["key"]) == ([2.5], "1")
    for invalid_option in ("#rate=0", "#rate=fast", "#speed=1"):
        with pytest.raises(InputError, match="#rate=5"):
            parse_with_stub("libpostal", [], "Stowe", invalid_option)


TOWNS = [f"Town{number}" for number in range(60)]


@pytest.fixture
def interrupted_service(tmp_path, monkeypatch):
    """Yield the source, resume code, parsers and requests of a service that failed on the last town and recovered."""
    monkeypatch.setenv("MW_CACHE_DIR", str(tmp_path))
    parsers = [lambda text: StubResponse(500) if text == TOWNS[-1] else parse_as_city(text)]
    with serve_http(make_libpostal_service_handler(lambda text: parsers[-1](text))) as (url, requests):
        parser = open_model(f"libpostal+{url}").parser
        parser.parse(TOWNS[:30])
        with pytest.raises(InputError, match=r"answers so far \(59\) are kept") as error_info:
            parser.parse(TOWNS[30:])
        parsers.append(parse_as_city)
        requests.clear()
        yield f"libpostal+{url}", re.search(r"MW_RESUME=(\w+)", str(error_info.value))[1], parsers, requests


def test_failed_run_resumes_once_with_approval_blocker(interrupted_service, monkeypatch, tmp_path):
    source, code, _, requests = interrupted_service
    assert b"Town" not in b"".join(path.read_bytes() for path in (tmp_path / "interrupted").iterdir())
    monkeypatch.setenv("MW_RESUME", code)
    model = open_model(source)
    resumed = model.parser.parse(TOWNS)
    assert len(requests) == 6 + 1
    assert "59 of its answers are from an earlier run" in model.approval_blockers[0]
    reopened = open_model(source)
    assert (reopened.parser.parse(TOWNS), reopened.approval_blockers, len(requests)) == (resumed, (), 7 + 60)


@pytest.mark.parametrize("code", ["", "1"])
def test_saved_predictions_require_resume_code(interrupted_service, monkeypatch, code):
    source, _, parsers, _ = interrupted_service
    monkeypatch.setenv("MW_RESUME", code)
    parsers.append(lambda _: [])
    assert all(parse.is_empty for parse in open_model(source).parser.parse(TOWNS))


def test_changed_service_is_not_resumed(interrupted_service, monkeypatch):
    source, code, parsers, _ = interrupted_service
    monkeypatch.setenv("MW_RESUME", code)
    parsers.append(lambda _: [])
    with pytest.raises(InputError, match="has changed since"):
        open_model(source).parser.parse(TOWNS)
