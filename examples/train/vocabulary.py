"""Build a bundle's tokenizer, lexicons and postcode file from the training set."""

import io
import struct
from collections import Counter

import msgspec
import sentencepiece

from examples.train.corpus import TrainingExample
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES
from pytest_mailwoman.parsers.bundle.tokenizer import normalize_case_2026_08

VOCABULARY_SIZE = 1200
STREET_TYPE_LEXICON_FILENAME = "street-type-lexicon-v1.json"
LOCALITY_LEXICON_FILENAME = "locality-surface-lexicon-v1.json"

_MIN_OCCURRENCES = 4  # if every value were listed, the model would learn that an unlisted word is never a town
_POSTCODE_KEY_BYTES = 10


def build_vocabulary_files(examples: list[TrainingExample]) -> dict[str, bytes]:
    value_counts = Counter(
        (tag, example.country, example.raw[start:end]) for example in examples for tag, start, end in example.spans
    )

    def find_common_values(target_tag: str) -> set[str]:
        return {
            value.lower()
            for (tag, _, value), count in value_counts.items()
            if tag == target_tag and count >= _MIN_OCCURRENCES
        }

    countries, regions, towns = map(find_common_values, ("country", "region", "locality"))
    gazetteer = {
        "country": countries,
        "region": {region for region in regions - towns if len(region) > 2},
        "po_box": _find_frequent_words(value_counts, {"po_box"}, 10),
        "cedex": {"cedex"},
        "homograph": regions & towns,
    }
    street_types = _find_frequent_words(value_counts, {"street", "street_suffix"}, 100)
    return {
        "tokenizer.model": _train_tokenizer(examples),
        "anchor-lexicon-v1.json": _build_lexicon(gazetteer),
        "country-surface-lexicon-v1.json": _build_lexicon({"country_surface": countries, "country_ambiguous": {"us"}}),
        STREET_TYPE_LEXICON_FILENAME: _build_lexicon({"street_type": street_types}),
        LOCALITY_LEXICON_FILENAME: _build_lexicon({"locality": towns, "locality_homograph": towns & regions}),
        "postcode-us.bin": _build_postcode_table(value_counts),
    }


def _train_tokenizer(examples: list[TrainingExample]) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(normalize_case_2026_08(example.raw) for example in examples),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        character_coverage=0.998,
        split_digits=True,
        user_defined_symbols=list(",./()#"),  # a piece must not cross a span boundary
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _find_frequent_words(value_counts: Counter[tuple[str, str, str]], tags: set[str], min_count: int) -> set[str]:
    word_counts: Counter[str] = Counter()
    for (tag, _, value), count in value_counts.items():
        if tag in tags:
            word_counts.update({word.strip("./"): count for word in value.lower().split()})
    return {word for word, count in word_counts.items() if count >= min_count and word.isalpha() and len(word) > 1}


def _build_lexicon(slots: dict[str, set[str]]) -> bytes:
    bits = {slot: 1 << index for index, slot in enumerate(slots)}
    phrases = sorted(set().union(*slots.values()))
    entries = {phrase: sum(bits[slot] for slot in slots if phrase in slots[slot]) for phrase in phrases}
    max_ngram = max(len(phrase.split()) for phrase in phrases)
    lexicon = {"slots": list(slots), "bits": bits, "max_ngram": max_ngram, "entries": entries, "code_entries": {}}
    return msgspec.json.encode(lexicon | {"rules": {"digit_guard": False}})


def _build_postcode_table(value_counts: Counter[tuple[str, str, str]]) -> bytes:
    """Encode the frequent postcodes. The corpus has no coordinates, so every position is (0, 0): unknown."""
    keys = {
        (value.upper().replace(" ", "").encode(), LOCALE_COUNTRIES.index(country))
        for (tag, country, value), count in value_counts.items()
        if tag == "postcode" and country in LOCALE_COUNTRIES and count >= _MIN_OCCURRENCES
    }
    header = struct.pack("<4sIB", b"PCB1", len(keys), len(LOCALE_COUNTRIES)) + "".join(LOCALE_COUNTRIES).encode()
    records = (struct.pack(f"<{_POSTCODE_KEY_BYTES}sBhh", key, country, 0, 0) for key, country in sorted(keys))
    return header + bytes([_POSTCODE_KEY_BYTES]) + b"".join(records)
