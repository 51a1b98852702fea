"""Request handlers for `serve_http` that reject the same requests as the real parser and geocoder services.

Each factory takes the function that computes the results.
"""

from tests.support.server import StubResponse


def make_libpostal_service_handler(parse):
    """Emulate Who's On First's libpostal server, which Pelias runs on port 4400."""

    def handle_request(request):
        if request.path != "/parse":
            return StubResponse(404)
        if request.method != "GET" or not request.query.get("address"):
            return StubResponse(400)
        return parse(request.query["address"])

    return handle_request


def make_libpostal_rest_handler(parse):
    def handle_request(request):
        if request.path != "/parser":
            return StubResponse(404)
        return parse(request.body.get("query", "")) if request.method == "POST" else StubResponse(405)

    return handle_request


def make_libpostal_drop_in_handler(parse):
    def handle_request(request):
        if request.path != "/parse":
            return StubResponse(404)
        parameters = request.body or request.query
        text = parameters.get("query") or parameters.get("address")
        return parse(text) if text else StubResponse(400)

    return handle_request


def make_mailwoman_api_handler(respond):
    def handle_request(request):
        if request.path not in ("/v1/parse", "/v1/geocode"):
            return StubResponse(404)
        text, mode = (request.body or {}).get("address", ""), (request.body or {}).get("input_mode")
        is_too_long = len(text.encode("utf-16-le")) > 2 * 1024
        if not text.strip() or is_too_long or mode not in (None, "fragmented", "formatted"):
            return StubResponse(400)
        return respond(text)

    return handle_request


def make_photon_handler(search, *, supports_country_filter=True):
    """Emulate Photon, with features from `search(parameters)`. It has no country filter before 1.1.0."""
    allowed_parameters = {"q", "limit", "lang", "lat", "lon"} | ({"countrycode"} if supports_country_filter else set())

    def handle_request(request):
        parameters = request.query
        if request.path != "/api":
            return StubResponse(404)
        has_partial_point = ("lat" in parameters) != ("lon" in parameters)
        if not parameters.get("q") or not parameters.keys() <= allowed_parameters or has_partial_point:
            return StubResponse(400)
        if parameters.get("lang", "en") not in ("de", "en", "fr", "it"):
            return StubResponse(400)
        features = search(parameters)
        if country := parameters.get("countrycode"):
            features = [feature for feature in features if feature["properties"]["countrycode"] == country.upper()]
        return {"type": "FeatureCollection", "features": features[: int(parameters.get("limit", 15))]}

    return handle_request


def make_pelias_handler(search):
    def handle_request(request):
        parameters = request.query
        required_by_path = {"/v1/search": "text", "/v1/autocomplete": "text", "/v1/reverse": "point.lat"}
        if request.path not in required_by_path:
            return StubResponse(404)
        has_partial_point = ("focus.point.lat" in parameters) != ("focus.point.lon" in parameters)
        if not parameters.get(required_by_path[request.path]) or has_partial_point:
            return StubResponse(400)
        return {"type": "FeatureCollection", "features": search(parameters)[: int(parameters.get("size", 10))]}

    return handle_request
