"""The commands that run one model: `parse` and `explain`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from pytest_mailwoman.cli.common import ModelArgument, NoCacheOption, build_predictor, load_project_with_hooks

app = typer.Typer()

OptionalSpecOption = Annotated[
    str | None, typer.Option("--spec", metavar="SPEC", help="Use this spec's input mode and overlays.")
]
DecoderOption = Annotated[
    Literal["2026-08", "2026-11"] | None,
    typer.Option(help="Mailwoman's decoder, if there is no --spec. By default the older, if the model allows it."),
]


@app.command("parse")
def run_parse_command(
    model: ModelArgument,
    inputs: Annotated[Path, typer.Argument(metavar="INPUTS.jsonl", help='One {"raw": ..., "country": ...} per line.')],
    spec: OptionalSpecOption = None,
    input_mode: Annotated[
        Literal["fragmented", "formatted"], typer.Option(help="How a bundle is run, if there is no --spec.")
    ] = "fragmented",
    decoder: DecoderOption = None,
    no_cache: NoCacheOption = False,
    reference: Annotated[
        bool, typer.Option("--reference", help="Run each address singly and padded, as Mailwoman does. Slower.")
    ] = False,
    confidence: Annotated[bool, typer.Option("--confidence", help="Add the model's confidence to each span.")] = False,
) -> None:
    """Parse addresses with a model. The predictions are printed in the same order."""
    from pytest_mailwoman.base.readers import encode_json_lines
    from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings
    from pytest_mailwoman.parsers.models import open_model
    from pytest_mailwoman.parsers.recorded import build_prediction_record, read_parser_inputs

    parser_inputs = read_parser_inputs(inputs)
    if spec is None:
        settings = InferenceSettings(input_mode=input_mode, reference=reference, decoder_version=decoder)
        opened_model = open_model(model, bundle_options=BundleOptions(settings))
    else:
        from pytest_mailwoman.gate.models import resolve_model

        opened_model = resolve_model(model, load_project_with_hooks(spec).spec, reference=reference)
    predictor = build_predictor(no_cache)
    parses = predictor.predict(opened_model, parser_inputs)
    records = (
        build_prediction_record(text, parse, country, with_confidence=confidence)
        for (text, country), parse in zip(parser_inputs, parses, strict=True)
    )
    sys.stdout.buffer.writelines(encode_json_lines(records))
    for note in (*opened_model.notes, *predictor.notes):
        print(note, file=sys.stderr)


@app.command("explain")
def run_explain_command(
    model: ModelArgument,
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The address, in quotes.", show_default=False)],
    spec: OptionalSpecOption = None,
    country: Annotated[
        str, typer.Option(metavar="CODE", help="The address's country, for a model or overlay that uses it.")
    ] = "",
    decoder: DecoderOption = None,
) -> None:
    """Show how a model parses one address, token by token."""
    from pytest_mailwoman.address.countries import parse_country_code
    from pytest_mailwoman.address.labels import validate_address_text
    from pytest_mailwoman.base.errors import InputError
    from pytest_mailwoman.gate.models import resolve_model
    from pytest_mailwoman.parsers.bundle import BundleModel, BundleOptions, InferenceSettings
    from pytest_mailwoman.parsers.models import open_model
    from pytest_mailwoman.parsers.protocol import ParserInput, parse_inputs, strip_unused_countries
    from pytest_mailwoman.report.parses import format_span_table, format_token_table

    try:
        text = validate_address_text(address.encode().decode())
        country = parse_country_code(country) if country else ""
    except UnicodeError:
        raise InputError("the address is not UTF-8. Set your terminal to that encoding.") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    reference_options = BundleOptions(InferenceSettings(reference=True, decoder_version=decoder))
    if spec is None:
        opened_model = open_model(model, bundle_options=reference_options)
    else:
        opened_model = resolve_model(model, load_project_with_hooks(spec).spec, reference=True)
    parser = opened_model.get_parser(country)
    if country and spec is None and strip_unused_countries(parser, [ParserInput(text, country)]) == [ParserInput(text)]:
        raise InputError("this model takes no country hint, so --country can only select an overlay. Give --spec too.")
    if isinstance(opened_model, BundleModel):
        print(*format_token_table(text, opened_model.trace_parse(text, country)), sep="\n")
    else:
        print(f"{opened_model.name} is not a bundle, so only its spans can be shown.", file=sys.stderr)
    print(*format_span_table(text, parse_inputs(parser, [ParserInput(text, country)])[0]), sep="\n")
    for note in opened_model.notes:
        print(note, file=sys.stderr)
