"""Open a MODEL argument of any kind."""

from contextlib import suppress
from pathlib import Path

from pytest_mailwoman.address.labels import load_label_map
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.base.urls import is_service_url
from pytest_mailwoman.parsers.bundle import BundleOptions, hash_bundle_files, open_bundle_model
from pytest_mailwoman.parsers.command import COMMAND_PREFIX, CommandParser, split_command_options
from pytest_mailwoman.parsers.function import FunctionParser, find_callable_source_files
from pytest_mailwoman.parsers.protocol import Model, hash_content_and_settings
from pytest_mailwoman.parsers.recorded import RecordedParser

_RECORDED_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ESTIMATED_PREDICTION_BYTES = 300
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".pl", ".jar", ".wasm")


def open_model(
    name: str, *, relative_to: Path = Path(), bundle_options: BundleOptions | None = None, baseline: Model | None = None
) -> Model:
    """Open the MODEL argument `name`. A bare ONNX file uses the tokenizer, card and lexicons of `baseline`."""
    bundle_options = bundle_options or BundleOptions()
    if name.startswith(COMMAND_PREFIX):
        return _open_command_model(name, relative_to)
    source, _, labels = name.partition("#labels=")
    label_map = load_label_map(labels or None, relative_to)
    if source.startswith("python:"):
        source_hashes = {path: files.hash_file(path) for path in find_callable_source_files(source, relative_to)}
        parser = FunctionParser(source.removeprefix("python:"), relative_to, label_map)
        return Model(name, "callable", parser, None, digests=files.index_hashes_by_filename(source_hashes))
    if is_service_url(source, relative_to):
        from pytest_mailwoman.parsers.service import ServiceParser

        service = ServiceParser(source, label_map, input_mode=bundle_options.settings.input_mode)
        return Model(
            service.name, "service", service, None, notes=service.notes, approval_blockers=service.approval_blockers
        )
    if source.lower().endswith(_RECORDED_SUFFIXES):
        with files.wrap_memory_errors(name):
            recorded = RecordedParser(relative_to / files.expand_user(source), label_map)
        return Model(name, "recorded", recorded, hash_content_and_settings(recorded.sha256, labels=dict(label_map)))
    if labels:
        raise InputError(f"{source} is a bundle, whose model card defines its labels. Remove `#labels=`.")
    return open_bundle_model(source, relative_to, bundle_options, baseline)


def stop_model_processes(*models: Model | None) -> None:
    """Stop the programs of the `command:` models among `models`."""
    for model in models:
        if model and isinstance(model.parser, CommandParser):
            model.parser.stop_processes()


def estimate_recorded_row_count(name: str, relative_to: Path) -> int:
    """Estimate a recorded model's number of predictions from its file size. Return 0 for other models."""
    source = name.partition("#labels=")[0]
    if source.lower().endswith(_RECORDED_SUFFIXES) and not name.startswith((COMMAND_PREFIX, "python:")):
        with suppress(InputError, OSError, ValueError):
            return (relative_to / files.expand_user(source)).stat().st_size // _ESTIMATED_PREDICTION_BYTES
    return 0


def _open_command_model(name: str, relative_to: Path) -> Model:
    """Open a `command:` model, and hash the bundles and scripts among its arguments.

    The first bundle's digests are keyed by filename, and later ones' by `NUMBER/filename`.
    """
    command, options = split_command_options(name)
    source, _, labels = command.partition("#labels=")
    parser = CommandParser(source, relative_to, load_label_map(labels or None, relative_to), **options)
    argument_values = [arg.partition("=")[2] if arg.startswith("-") else arg for arg in parser.arguments]
    bundle_digests = list(filter(None, (hash_bundle_files(relative_to / value) for value in argument_values if value)))
    digests = {
        f"{number}/{file}" if number > 1 else file: sha256
        for number, file_digests in enumerate(bundle_digests, 1)
        for file, sha256 in file_digests.items()
    }
    scripts = [path for value in argument_values if (path := relative_to / value).suffix.lower() in _SCRIPT_SUFFIXES]
    if "/" in parser.arguments[0] and not Path(parser.arguments[0]).is_absolute():
        scripts.append(relative_to / parser.arguments[0])
    digests |= files.index_hashes_by_filename({path: files.hash_file(path) for path in scripts if path.is_file()})
    return Model(redact_text(name, relative_to), "command", parser, None, digests=digests)
