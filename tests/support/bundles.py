"""Build tiny but real bundles in milliseconds, and modified copies of the published one.

    directory = make_bundle(tmp_path / "good", {"Mill": "street", "Stowe": "locality", "7": "house_number"})

The model is a lookup table by token. A listed word is one token, in each of its usual letter cases, and gets its
tag. Other tokens are `O`, and a comma ends a span. Adjacent tokens with the same tag form one span. The real decoder
still runs, so a five-digit postcode is repaired and `Apt 4` gets its logit bias.
"""

import hashlib
import json
import shutil
import string
import struct
import tarfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_mailwoman.parsers.bundle import load_bundle
from pytest_mailwoman.parsers.bundle.card import CHANNEL_WIDTHS, ModelCard
from pytest_mailwoman.parsers.bundle.contents import DEFAULT_INFERENCE_SETTINGS
from pytest_mailwoman.parsers.bundle.parser import BundleParser

TAGS = (
    *("country", "region", "locality", "dependent_locality", "postcode", "subregion", "cedex", "venue", "street"),
    *("house_number", "street_prefix", "street_suffix", "unit", "po_box", "intersection_a", "intersection_b"),
)
LABELS = ("O", *(f"{prefix}-{tag}" for tag in TAGS for prefix in "BI"))
DEFAULT_WORD_TAGS = {
    **dict.fromkeys(["7", "12", "41"], "house_number"),
    **dict.fromkeys(["Mill", "Main", "Alder"], "street"),
    **dict.fromkeys(["Ln", "St", "Rd"], "street_suffix"),
    **dict.fromkeys(["Stowe", "Barre", "Paris"], "locality"),
    "VT": "region",
    "05672": "postcode",
}
DOMINANT_LOGIT = 20.0
"""A logit that exceeds every logit bias of the decoder."""

_LEXICONS = {
    "gazetteer": (["country", "region", "po_box", "cedex", "homograph"], {"vermont": 2, "france": 1}, {"VT": 2}),
    "country": (["country_surface", "country_ambiguous"], {"france": 1, "united states": 1}, {}),
    "street_type": (["street_type"], {"ln": 1, "st": 1, "rd": 1}, {}),
    "locality_surface": (["locality", "locality_homograph"], {"stowe": 1, "paris": 3}, {}),
}


def make_bundle(
    directory,
    words=DEFAULT_WORD_TAGS,
    *,
    vocabulary=(),
    channels=(),
    channel_tags=None,
    locale="en-us",
    card=None,
    edit=None,
):
    """Write a bundle and return its directory.

    Args:
        words: Maps each word to a tag, or to {label: logit} for a narrow margin.
        vocabulary: Extra words for the tokenizer. Bundles with the same set of words have identical tokenizers,
            which a standalone ONNX file needs in order to use the baseline's.
        channels: The feature channels that the graph takes and the model card requires.
        channel_tags: Maps a channel to the tag of every token that it marks. It overrides `words`.
        card: Overrides of the model card's fields.
        edit: Called with the `ModelProto` before it is saved.
    """
    directory = Path(directory)
    channel_tags = channel_tags or {}
    channels = [channel for channel in CHANNEL_WIDTHS if channel in channels or channel in channel_tags]
    pieces = _build_pieces([*words, *vocabulary])
    model = _build_lookup_model(_build_logit_table(pieces, words), channels, channel_tags)
    if edit:
        edit(model)
    content = {"model.onnx": model.SerializeToString(), "tokenizer.model": _encode_tokenizer(pieces)}
    content |= _build_channel_files(channels, locale)
    checksums = {name: hashlib.md5(data).hexdigest() for name, data in content.items()}
    return _write_bundle_files(directory, content, locale, channels, {"files_md5": checksums, **(card or {})}, {})


def make_parser(directory, words=DEFAULT_WORD_TAGS, *, settings=DEFAULT_INFERENCE_SETTINGS, **options):
    """Write a bundle with `make_bundle`, and return its parser."""
    return BundleParser(load_bundle(str(make_bundle(directory, words, **options)), relative_to=Path()), settings)


def set_weights(model, **arrays):
    """Add initializers to `model`, or replace existing ones such as the `table` and `locale` logits."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, array in arrays.items():
        tensor = tensors.get(name) or model.graph.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), name))


ADDRESS_SYSTEMS = {
    "count": 40,
    "no_hint": 40,
    "members": {"GB/local": 0, "FR/local": 1, "NO/local": 8, "US/local": 14, "JP/local": 25, "JP/latin": 26},
}


def add_locale_hint(model, table, *, target_output="logits", name="locale_hint"):
    """Add a hint input to `model`, which selects a row of `table` to add to every token of `target_output`."""
    producer = next(node for node in model.graph.node if target_output in node.output)
    producer.output[list(producer.output).index(target_output)] = f"before_{name}"
    set_weights(model, **{f"{name}_table": np.float32(table)[:, None, :]})
    model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch"]))
    index = list(model.graph.node).index(producer) + 1
    model.graph.node.insert(index, helper.make_node("Gather", [f"{name}_table", name], [f"{name}_row"]))
    model.graph.node.insert(index + 1, helper.make_node("Add", [f"before_{name}", f"{name}_row"], [target_output]))


def make_hint_table(tags, logit=2 * DOMINANT_LOGIT):
    """Return a table for `add_locale_hint` that biases every token to `tags[hint_id]`. Id -1 is the last row."""
    table = np.zeros((ADDRESS_SYSTEMS["count"] + 2, len(LABELS)))
    for system, tag in tags.items():
        table[system, LABELS.index(f"B-{tag}")] = logit
    return table


def copy_bundle_with_hint(source_directory, output_directory):
    """Copy the published bundle, with a seeded embedding of the hint added before its first layer norm."""
    output_directory = Path(output_directory)
    shutil.copytree(source_directory, output_directory, copy_function=shutil.copyfile)
    model = onnx.load(output_directory / "model.onnx")
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    add_locale_hint(model, np.random.default_rng(0).normal(0, 0.5, (41, 384)), target_output=norm.input[0])
    onnx.save(model, output_directory / "model.onnx")
    card = json.loads((output_directory / "model-card.json").read_bytes()) | {"address_systems": ADDRESS_SYSTEMS}
    (output_directory / "model-card.json").write_text(json.dumps(card), encoding="utf-8")
    return output_directory


def make_overlay(directory, *, channels=(), locale="fr-fr", card=None, base="@mailwoman/neural-weights-en-us"):
    """Write an overlay whose only postcode is 75001, and return its directory."""
    package = {"mailwoman": {"baseWeights": base}, "dependencies": {base: "1.0.0"}}
    return _write_bundle_files(
        Path(directory), _build_channel_files(channels, locale), locale, channels, card or {}, package
    )


def make_tarball(directory, path):
    """Pack the bundle in `directory` as npm does, and return `path`."""
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        archive.add(directory, "package")
    return Path(path)


def copy_bundle_with_noise(source_directory, output_directory, strength, seed=0):
    """Copy a bundle, adding seeded noise of `strength` standard deviations to each 8-bit weight matrix.

    Of 100 parses by the published model, 0.2 changes about 4, 0.5 about 13, and 1 nearly all.
    """
    output_directory = Path(output_directory)
    shutil.copytree(source_directory, output_directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    model = onnx.load(output_directory / "model.onnx")
    rng = np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.INT8 and len(tensor.dims) == 2:
            weights = numpy_helper.to_array(tensor).astype(np.float32)
            weights += strength * weights.std() * rng.standard_normal(weights.shape, np.float32)
            tensor.CopyFrom(numpy_helper.from_array(weights.round().clip(-127, 127).astype(np.int8), tensor.name))
    onnx.save(model, output_directory / "model.onnx")
    return output_directory


def encode_postcode_file(records):
    """Encode a `postcode-<cc>.bin` from (key, country, latitude, longitude) records, in stored units."""
    countries = sorted({record[1] for record in records})
    header = struct.pack("<4sIB", b"PCB1", len(records), len(countries)) + "".join(countries).encode() + b"\x08"
    return header + b"".join(
        struct.pack("<8sBhh", key.encode(), countries.index(country), lat, lon)
        for key, country, lat, lon in sorted(records)
    )


def encode_pair_index_file(pairs, country="us"):
    """Encode a `pair-index-<cc>.bin` from (dependent locality, locality) pairs."""
    fields = {"country": country, "schemaVersion": 3, "tagTable": ["dependent_locality", "locality"]}
    header = json.dumps(fields | {"delta": 10, "parentDelta": 5, "transitionBeta": 5}).encode()
    records = b"".join(
        b"".join(struct.pack("<H", len(name.encode())) + name.encode() for name in pair) + b"\0\1" for pair in pairs
    )
    return b"PIX1" + struct.pack("<I", len(header)) + header + struct.pack("<I", len(pairs)) + records


def _write_bundle_files(directory, content, locale, channels, card, package):
    requires = {channel: {"required": True} for channel in channels}
    card = {"locale": locale, "labels": LABELS, "requires": requires} | card
    package = {"name": f"@mailwoman/neural-weights-{locale}", "version": "1.0.0"} | package
    directory.mkdir(parents=True, exist_ok=True)
    metadata_files = {"model-card.json": json.dumps(card).encode(), "package.json": json.dumps(package).encode()}
    for name, data in (content | metadata_files).items():
        (directory / name).write_bytes(data)
    return directory


def _build_channel_files(channels, locale):
    country = locale[-2:]
    names = ModelCard().get_channel_filenames(country)
    content = {}
    for channel in channels:
        if channel == "anchor":
            postcode = "75001" if country == "fr" else "05672"
            content[names[channel]] = encode_postcode_file([(postcode, country.upper(), 16187, -13231)])
        else:
            slots, entries, codes = _LEXICONS[channel]
            lexicon = {"slots": slots, "bits": {slot: 1 << index for index, slot in enumerate(slots)}, "max_ngram": 3}
            content[names[channel]] = json.dumps(lexicon | {"entries": entries, "code_entries": codes}).encode()
    return content


def _list_case_variants(phrase):
    return [
        f"▁{variant}" for word in phrase.split() for variant in (word.upper(), word.lower(), word.capitalize(), word)
    ]


def _build_pieces(words):
    """Return (piece, SentencePiece type) in id order: padding, unknown, bytes, characters, then whole words."""
    pieces = ["▁", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces += sorted({piece for word in words for piece in _list_case_variants(word)})
    byte_pieces = [(f"<0x{byte:02X}>", 6) for byte in range(256)]
    return [("<pad>", 3), ("<unk>", 2), *byte_pieces, *((piece, 1) for piece in pieces)]


def _encode_protobuf_field(number, payload):
    """Encode a length-delimited protobuf field. `payload` must be under 128 bytes."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def _encode_tokenizer(pieces):
    """Encode a unigram SentencePiece model with byte fallback directly, because training one is slower."""
    score = b"\x15" + struct.pack("<f", -1.0)
    encoded_pieces = b"".join(
        _encode_protobuf_field(1, _encode_protobuf_field(1, text.encode()) + score + bytes([0x18, piece_type]))
        for text, piece_type in pieces
    )
    return (
        encoded_pieces
        + _encode_protobuf_field(2, b"\x98\x02\x01")
        + _encode_protobuf_field(3, _encode_protobuf_field(1, b"identity"))
    )


def _build_logit_table(pieces, words):
    ids = {text: index for index, (text, _) in enumerate(pieces)}
    table = np.zeros((len(pieces), len(LABELS)), np.float32)
    table[:, 0] = DOMINANT_LOGIT
    for word, tag in words.items():
        for piece in _list_case_variants(word):
            table[ids[piece]] = 0
            for label, logit in (tag if isinstance(tag, dict) else {f"B-{tag}": DOMINANT_LOGIT}).items():
                table[ids[piece], LABELS.index(label)] = logit
    return table


def _build_lookup_model(table, channels, channel_tags):
    def make_info(name, *shape, element_type=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, element_type, ["batch", "sequence", *shape])

    inputs = [make_info(name, element_type=TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    weights = {"table": table, "last": np.array([-1]), "locale": np.zeros((1, 9), np.float32)}
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["looked_up"])]
    for channel in channels:
        inputs += [
            make_info(f"{channel}_features", CHANNEL_WIDTHS[channel]),
            make_info(f"{channel}_confidence"),
        ]
    for channel, tag in channel_tags.items():
        weights[f"{channel}_push"] = np.float32(2 * DOMINANT_LOGIT) * (np.array(LABELS) == f"B-{tag}")
        nodes += [
            helper.make_node("Unsqueeze", [f"{channel}_confidence", "last"], [f"{channel}_column"]),
            helper.make_node("Mul", [f"{channel}_column", f"{channel}_push"], [channel]),
        ]
    nodes += [
        helper.make_node("Sum", ["looked_up", *channel_tags], ["logits"]),
        helper.make_node("Identity", ["locale"], ["locale_logits"]),
    ]
    outputs = [
        make_info("logits", len(LABELS)),
        helper.make_tensor_value_info("locale_logits", TensorProto.FLOAT, [1, 9]),
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "lookup", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
