"""The commands that set up a project and its spec: `init`, `hash`, `inputs`, `schema` and `plan`."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.cli.common import (
    EXIT_NOT_PASSED,
    NoCacheOption,
    SpecArgument,
    build_predictor,
    load_project_with_hooks,
)

app = typer.Typer()

_TEMPLATE_DIRECTORIES = ("release_specs", "golden", "examples")
_WORKFLOW_PATH = Path("examples/ci/github.yml")
_EXCLUDED_SUFFIXES = (".py", ".pyc", ".txt")  # the scripts that build the data, and their requirements
_STATE_FILE_PATTERN = re.compile(r"\.|looks\.jsonl$")  # what runs in a source checkout leave beside its specs

SchemaName = Literal["spec", "verdict", "manifest"]


@app.command("init")
def run_init_command(directory: Annotated[Path, typer.Argument(metavar="DIR")] = Path()) -> None:
    """Start a project. It gets specs, data, two example models and a CI workflow."""
    from pytest_mailwoman.base import files

    packaged = files.get_packaged_directory()
    sources = {
        source.relative_to(packaged): source
        for subdirectory in _TEMPLATE_DIRECTORIES
        for source in sorted((packaged / subdirectory).rglob("*"))
        if source.is_file() and source.suffix not in _EXCLUDED_SUFFIXES and not _STATE_FILE_PATTERN.match(source.name)
    }
    sources[Path(".github/workflows/release-gate.yml")] = sources[_WORKFLOW_PATH]
    contents = {directory / name: files.read_file_bytes(source) for name, source in sources.items()}
    for path, data in contents.items():
        if path.exists() and files.read_file_bytes(path) != data:
            raise InputError("it exists with other content, so nothing was written. Use another directory.", path)
    for path, data in contents.items():
        files.write_atomic(path, data)
    for subdirectory in _TEMPLATE_DIRECTORIES:
        if not (attributes_path := directory / subdirectory / ".gitattributes").exists():
            merge_rule = "looks.jsonl merge=union\n" if subdirectory == "release_specs" else ""
            rules = f"# Pinned by hash, so git must not convert line ends.\n* -text\n{merge_rule}"
            files.write_atomic(attributes_path, rules)
    summary = f"Wrote {format_count(len(contents), 'file')} to {directory}. Try the example:"
    print(escape_control_characters(summary), end="\n\n")
    if directory.resolve() != Path.cwd():
        print(escape_control_characters(f"    cd {shlex.quote(str(directory))}"))
    print("    pytest --mw-candidate examples/models/newer --mw-spec example.yaml\n")
    print("Then make release_specs/spec-v1.yaml your own.")


@app.command("hash")
def run_hash_command(spec: SpecArgument) -> None:
    """Print the hashes that pin a spec's baseline and collections."""
    from pytest_mailwoman.collection.loading import combine_collections
    from pytest_mailwoman.gate.models import compute_model_hash, open_configured_baseline

    project = load_project_with_hooks(spec)
    collections_by_key = project.source.read_unpinned_collections()
    lines = []
    for key, collections in collections_by_key.items():
        for collection in collections:
            label = key if len(collections) == 1 else f"{key} {escape_control_characters(collection.name)}"
            lines.append([label, f"sha256: {collection.sha256}"])
    if (baseline := open_configured_baseline(project.spec)) and collections_by_key["collection"]:
        sha256 = compute_model_hash(baseline, combine_collections(collections_by_key["collection"]), build_predictor())
        lines.insert(0, ["baseline", f"sha256: {sha256}"])
    print(*format_columns(lines), sep="\n")


@app.command("inputs")
def run_inputs_command(
    spec: SpecArgument,
    stage: Annotated[
        Literal["confirmation", "selection"], typer.Option(help="`selection` lists the texts of a trial.")
    ] = "confirmation",
) -> None:
    """List every text that a run needs. Any parser can then record its answers to them."""
    from pytest_mailwoman.base.readers import encode_json_lines
    from pytest_mailwoman.gate.plan import compile_plan

    project = load_project_with_hooks(spec)
    is_selection_run = stage == "selection"
    plan = compile_plan(project, is_selection_run=is_selection_run)
    inputs = dict.fromkeys(plan.iter_inputs(project.source.open_collection(is_selection_run=is_selection_run)))
    sys.stdout.buffer.writelines(encode_json_lines({"raw": text, "country": country} for text, country in inputs))


@app.command("ledger")
def run_ledger_command(
    spec: SpecArgument,
    all_paths: Annotated[
        bool, typer.Option("--all", help="Print every path to commit after a look, whether or not it exists yet.")
    ] = False,
) -> None:
    """Print the path of a spec's ledger of looks, which belongs in git."""
    from pytest_mailwoman.gate.ledger import Ledger

    ledger = Ledger.of(load_project_with_hooks(spec).spec)
    print(*(ledger.list_written_paths() if all_paths else [ledger.path]), sep="\n")


def build_json_schema(name: SchemaName) -> dict[str, Any]:
    import msgspec

    from pytest_mailwoman.collection.manifest import CollectionManifest
    from pytest_mailwoman.evaluation.check import NO_HOOKS
    from pytest_mailwoman.gate.plan import build_spec_model, load_check_types
    from pytest_mailwoman.results.verdict import Verdict

    if name == "spec":
        schema = build_spec_model(load_check_types(NO_HOOKS)).model_json_schema()
    else:
        schema = msgspec.json.schema(Verdict if name == "verdict" else CollectionManifest)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@app.command("schema")
def run_schema_command(name: Annotated[SchemaName, typer.Argument(metavar="[spec|verdict|manifest]")] = "spec") -> None:
    """Print a file format's JSON Schema."""
    print(json.dumps(build_json_schema(name), indent=2, ensure_ascii=False))


@app.command("plan")
def run_plan_command(
    spec: SpecArgument,
    gain: Annotated[
        float | None,
        typer.Option(metavar="POINTS", min=-50, max=50, help="Give the chance that a model this much better passes."),
    ] = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print the spec with thresholds set from the baseline's scores.")
    ] = False,
    candidate: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also load this model, and count its look.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Use this in place of the spec's baseline. Mailwoman's specs need it."),
    ] = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Say whether a spec can pass, and with what chance. It needs no candidate."""
    from pytest_mailwoman.evaluation.check import find_baseline_blocker
    from pytest_mailwoman.gate.models import resolve_model
    from pytest_mailwoman.gate.plan import compile_plan
    from pytest_mailwoman.gate.power_analysis import PowerAnalysis, estimate_discordance
    from pytest_mailwoman.planning.feasibility import compute_feasibility, run_preflight
    from pytest_mailwoman.planning.suggestion import suggest_spec
    from pytest_mailwoman.planning.terminal import (
        format_conclusion,
        format_power_estimate,
        format_requirements,
        format_sample_size_hints,
    )

    if suggest and gain is not None:
        raise InputError("--suggest prints only a spec. Save it, and then plan it with --gain.")
    project = load_project_with_hooks(spec)
    plan = compile_plan(project)
    collection = project.source.open_collection()
    model = None if candidate is None else resolve_model(candidate, project.spec)
    preflight = run_preflight(plan, collection, build_predictor(no_cache), baseline, model)
    if suggest:
        if preflight.dry_run is None:
            raise InputError(f"--suggest needs the baseline's scores. {preflight.dry_run_error or 'Give --baseline.'}")
        if blocker := find_baseline_blocker(preflight.dry_run.evaluation):
            raise InputError(f"--suggest needs the baseline's scores. {blocker}")
        discordance_rate = estimate_discordance(project.spec, preflight.baseline, 0).rate
        print(suggest_spec(project.spec, collection, preflight.dry_run, discordance_rate, preflight.look.level), end="")
        return
    feasibility = compute_feasibility(plan, preflight.collection, preflight.look.level)
    blockers = [*preflight.blockers, *feasibility.blockers]
    lines = [f"{project.spec.name} {project.spec.version} on {collection.name} {collection.version}", ""]
    power_estimate = None
    if gain is not None and not blockers:
        discordance = estimate_discordance(project.spec, preflight.baseline, gain / 100)
        analysis = PowerAnalysis(plan, collection, preflight.look.level, preflight.dry_run)
        power_estimate = analysis.estimate_power(gain / 100, discordance.rate)
    lines += format_requirements(feasibility.requirements, preflight, power_estimate)
    if power_estimate and gain is not None:
        lines += format_power_estimate(power_estimate, gain, discordance)
    elif not blockers:
        lines += format_sample_size_hints(feasibility.requirements)
    print(*map(escape_control_characters, [*lines, *format_conclusion(blockers, power_estimate)]), sep="\n")
    if blockers:
        raise typer.Exit(EXIT_NOT_PASSED)
