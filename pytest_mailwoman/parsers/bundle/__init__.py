"""Load and run a Mailwoman model bundle. Importing this package loads no numerical library."""

from pytest_mailwoman.parsers.bundle.card import CHANNELS
from pytest_mailwoman.parsers.bundle.contents import InferenceSettings
from pytest_mailwoman.parsers.bundle.encoding import Encoded, encode_texts
from pytest_mailwoman.parsers.bundle.model import (
    BundleModel,
    BundleOptions,
    align_decoder_versions,
    deserialize_bundle_parser,
    open_bundle_model,
)
from pytest_mailwoman.parsers.bundle.parser import ParseTrace, TokenTrace, can_cpu_overflow_int8, get_runtime_info
from pytest_mailwoman.parsers.bundle.sources import hash_bundle_files, load_bundle

__all__ = [
    "CHANNELS",
    "BundleModel",
    "BundleOptions",
    "Encoded",
    "InferenceSettings",
    "ParseTrace",
    "TokenTrace",
    "align_decoder_versions",
    "can_cpu_overflow_int8",
    "deserialize_bundle_parser",
    "encode_texts",
    "get_runtime_info",
    "hash_bundle_files",
    "load_bundle",
    "open_bundle_model",
]
