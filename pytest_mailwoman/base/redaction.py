"""Redact URLs and commands. Any part may be a credential, so only the parts that are known to be public are kept."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError

URL_LIKE_PATTERN = re.compile(
    r"""(?<![^\s'"(=]) (?! npm: | python: | command: | [a-z]:[\\/] ) (?:
        [\w+.-]* (?: :/ | :\\ )                       # a scheme, possibly missing a slash
      | (?: [\w.-]+ \+ )? https? [:;/]                # or missing its colon
      | (?: libpostal | mailwoman | nominatim | photon | pelias ) \+
      | (?: localhost | \w+ \. [\w.-]+ ) : \d+ /      # a host, a port and a path
      | [\w.+-]+ : \S* @                              # a password
      | [^\s'"(=]* (?: [?&] [\w.-]+ = | / [^\s?]* \? \w  # a query
                     | @ [\w.-]+ : \d )               # a token before a host and port
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_PLACEHOLDER = "REDACTED"
_PLACEHOLDER_PATTERN = re.compile(rf"\b{_PLACEHOLDER}(-[0-9a-f]{{8}})?\b")
_DIGEST_ITERATIONS = 20_000
_CREDENTIAL_NAME_PATTERN = re.compile(r"key|token(?!i[sz])|secret|pass|credential|auth(?!or(?!i[sz]))", re.IGNORECASE)

_SCHEME_PATTERN = re.compile(r"[\w+.-]+://")
_URL_PATTERN = re.compile(
    r"(?:[^/?#]*@)?(?P<host>(?:\[[\w:.%]*]|[\w.-]*)(?::\d+)?)(?P<path>/[^?#@]*)?"
    r"(?:\?(?![^=]*@)(?P<query>[^#]*))?(?:#[^@]*)?"  # any other `@` may end a password that has a delimiter in it
)
_PUBLIC_SEGMENT_PATTERN = re.compile(r"|v\d{1,2}|api|parser?|search(\.php)?|geocode")

_COMMAND_PATTERN = re.compile(r"""(?<![^\s'"(=])command:""")
_MODEL_OPTION_PATTERN = re.compile(r"#(?:copies|timeout|labels)=[^#\s]*")
_OPTION_PATTERN = re.compile(r"--?|-[A-Za-z]{1,3}|--[a-z][A-Za-z0-9_-]*")
_ASSIGNMENT_PATTERN = re.compile(r"(-{0,2}[A-Za-z_][\w.-]*)=(?!=*$)(\S*)")  # not Base64's padding, nor a script
_PUBLIC_VALUE_PATTERN = re.compile(r"|run|exec|\d{1,5}(\.\d{1,5})?|[\w./~-]+\.(py|[cm]?[jt]s|sh|jar|onnx|jsonl?|ya?ml)")

_OUTPUT_URL_PATTERN = re.compile(r"""(?<![\w+.-])(?!file:)[\w+.-]+://[^\s'"<>]+""")
_TOKEN_PATTERN = re.compile(r"""[^\s'"\\/=:;,&@?#(){}]+""")
_MIN_SUBSTRING_LENGTH = 6


def redact_text(text: str, relative_to: Path = Path()) -> str:
    """Redact the first URL or `command:` in `text`, which is assumed to run to its end. Paths are unchanged.

    A hidden part becomes a placeholder with a digest, so that different services and commands keep different names.
    A part that is named as a credential gets no digest. A command's paths are resolved against `relative_to`.
    """
    url_match, command_match = URL_LIKE_PATTERN.search(text), _COMMAND_PATTERN.search(text)
    if command_match and not (url_match and url_match.start() < command_match.start()):
        return text[: command_match.end()] + _redact_command(text[command_match.end() :], relative_to)
    if url_match:
        return text[: url_match.start()] + _redact_url(text[url_match.start() :])
    return _redact_url(text) if "://" in text else text


def redact_output(output: str, command: str, relative_to: Path) -> str:
    """Redact a program's `output`: its URLs, what `redact_text` hides of `command`, and the environment's keys."""
    hidden_tokens = set(_TOKEN_PATTERN.findall(f"{command} {unquote(command)}"))
    hidden_tokens -= set(_TOKEN_PATTERN.findall(redact_text(command, relative_to)))
    secrets = {token for token in hidden_tokens if not _is_file_or_program(token, relative_to)}
    secrets |= {token[2:] for token in secrets if re.match(r"-\w.", token)}  # as in `-pPASSWORD`
    secrets |= {
        value
        for name, value in os.environ.items()
        if _CREDENTIAL_NAME_PATTERN.search(name) and len(value) >= _MIN_SUBSTRING_LENGTH
    }
    output = _OUTPUT_URL_PATTERN.sub(lambda match: _redact_url(match[0]), output)
    for secret in sorted(secrets, key=len, reverse=True):
        template = "{}" if len(secret) >= _MIN_SUBSTRING_LENGTH else r"(?<!\w){}(?!\w)"
        output = re.sub(template.format(re.escape(secret)), _PLACEHOLDER, output)
    return output


def reject_placeholders(source: str) -> None:
    """Raise `InputError` if `source` was copied from redacted output, since it would name another model."""
    if _PLACEHOLDER_PATTERN.search(source):
        raise InputError(f"{redact_text(source)} is a redacted name. Replace each {_PLACEHOLDER} by its value.")


def _build_placeholder(value: str) -> str:
    """Return the placeholder for `value`, with a digest that is slow to search. A placeholder is returned as it is."""
    if _PLACEHOLDER_PATTERN.fullmatch(value):
        return value
    digest = hashlib.pbkdf2_hmac("sha256", value.encode(errors="replace"), b"pytest-mailwoman", _DIGEST_ITERATIONS, 4)
    return f"{_PLACEHOLDER}-{digest.hex()}"


def _redact_url(url: str) -> str:
    """Keep the scheme, the host, the port and the protocols' own path segments. A malformed URL keeps its scheme."""
    scheme = match[0] if (match := _SCHEME_PATTERN.match(url)) else ""
    if not (scheme and (match := _URL_PATTERN.fullmatch(url, len(scheme)))):
        return scheme + _build_placeholder(url.removeprefix(scheme))
    path = "/".join(
        segment if _PUBLIC_SEGMENT_PATTERN.fullmatch(segment) else _build_placeholder(segment)
        for segment in (match["path"] or "").split("/")
    )
    parameters = (match["query"] or "").split("&")
    query = "&".join(item for item in parameters if not _CREDENTIAL_NAME_PATTERN.search(item.partition("=")[0]))
    return scheme + match["host"] + path + (f"?{_build_placeholder(query)}" if query else "")


def _redact_command(command: str, relative_to: Path) -> str:
    """Redact each argument of `command`. If none changes, its quoting is kept too."""
    command_line = _MODEL_OPTION_PATTERN.sub("", command)
    try:
        arguments = shlex.split(command_line)
    except ValueError:
        arguments = command_line.split()
    if (redacted := list(_iter_redacted_arguments(arguments, relative_to))) == arguments:
        return command
    return shlex.join(redacted) + "".join(_MODEL_OPTION_PATTERN.findall(command))


def _iter_redacted_arguments(arguments: Sequence[str], relative_to: Path) -> Iterator[str]:
    """Keep the program, a module after `-m`, the names of options and variables, and public values."""
    for previous, argument in zip([None, *arguments], arguments, strict=False):
        if previous and _OPTION_PATTERN.fullmatch(previous) and _CREDENTIAL_NAME_PATTERN.search(previous):
            yield _PLACEHOLDER
        elif match := _ASSIGNMENT_PATTERN.fullmatch(argument):
            name, value = match.groups()
            is_credential = _CREDENTIAL_NAME_PATTERN.search(name)
            yield f"{name}={_PLACEHOLDER if is_credential else _redact_value(value, relative_to)}"
        elif previous in (None, "-m") and re.fullmatch(r"[\w./~-]+", argument):
            yield argument
        else:
            yield argument if _OPTION_PATTERN.fullmatch(argument) else _redact_value(argument, relative_to)


def _redact_value(value: str, relative_to: Path) -> str:
    """Keep a file, a program, a short number or the public part of a URL."""
    if _PUBLIC_VALUE_PATTERN.fullmatch(value) or _is_file_or_program(value, relative_to):
        return value
    return _redact_url(value) if _SCHEME_PATTERN.match(value) else _build_placeholder(value)


def _is_file_or_program(value: str, relative_to: Path) -> bool:
    return os.path.exists(relative_to / files.expand_user(value)) or shutil.which(value) is not None  # noqa: PTH110
