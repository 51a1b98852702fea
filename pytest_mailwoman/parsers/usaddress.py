"""usaddress as a model: `python:pytest_mailwoman.parsers.usaddress:parse`."""

import re

from pytest_mailwoman.address.labels import convert_usaddress_tokens
from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base.errors import InputError

try:
    import usaddress
except ImportError:
    raise InputError("usaddress is not installed. Run: pip install usaddress") from None

_AMPERSAND_ENTITY_PATTERN = re.compile("&amp;|&#38;")  # usaddress shortens these to "&", which would shift the offsets


def parse(text: str) -> list[Span]:
    """Parse `text` into spans. usaddress returns ordered tokens without offsets, so each is searched for."""
    padded = _AMPERSAND_ENTITY_PATTERN.sub(lambda match: "&".ljust(len(match[0])), text)
    tokens, end = [], 0
    for token, label in usaddress.parse(padded):
        start = padded.index(token, end)
        end = start + len(token)
        tokens.append(Span(label, start, end))
    return convert_usaddress_tokens(text, tokens)
