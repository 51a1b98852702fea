"""A program as a model."""

import gc
import os
import shlex
import signal
import subprocess
import sys
import textwrap
from copy import replace
from pathlib import Path

import pytest

from pytest_mailwoman.api import evaluate
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.verification import load_verdict
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import ParserInput
from tests.base.test_parallel_map import wait_until
from tests.support.bundles import make_bundle, make_overlay
from tests.support.project import make_address, make_addresses, make_predictions

PROGRAM = """
import json, os, sys, time
def respond(raw, tag="locality"):
    print(json.dumps({{"raw": raw, "components": {{tag: raw}}}}))
with open("started", "a") as log:
    print(os.getpid(), file=log)
for line in sys.stdin.buffer:
    raw, country = json.loads(line).values()
{body}
"""
REPLAY_PROGRAM = """
import json, sys
predictions = {json.loads(line)['raw']: line for line in open('new.jsonl')}
for line in sys.stdin: print(predictions[json.loads(line)['raw']])
"""


@pytest.fixture
def open_command(tmp_path):
    def write_and_open(body="respond(raw)", arguments=""):
        (tmp_path / "my parser.py").write_text(PROGRAM.format(body=textwrap.indent(body, "    ")))
        return open_model(f"command:{shlex.quote(sys.executable)} -S 'my parser.py' {arguments}", relative_to=tmp_path)

    return write_and_open


def read_started_pids(directory):
    return [int(line) for line in (directory / "started").read_text().split()]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_command_receives_country_and_unmodified_text(open_command):
    model = open_command('respond(raw, {"US": "venue", "NO": "street"}[country])')
    inputs = [ParserInput('Å "$(x)"\n\u2028🏠 b', "US"), ParserInput('Å "$(x)"\n\u2028🏠 b', "NO")]
    assert [parse.spans for parse in Predictor().predict(model, inputs)] == [(("venue", 0, 13),), (("street", 0, 13),)]


def test_processes_share_inputs_start_once_and_stop_with_model(open_command, tmp_path):
    model = open_command('respond(raw, "city"); print("x" * 200, file=sys.stderr)', "#copies=3#labels=libpostal")
    inputs = [ParserInput(f"{'Stowe' * 40}{number}") for number in range(1_500)]
    parses = Predictor().predict(model, inputs)
    assert [parse.components(parser_input.text) for parser_input, parse in zip(inputs, parses, strict=True)] == [
        {"locality": parser_input.text} for parser_input in inputs
    ]
    assert len(read_started_pids(tmp_path)) == 3
    del model
    gc.collect()
    assert not any(map(is_running, read_started_pids(tmp_path)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('no such model')", r"(?s)on 'Stowe': it exited with status 1.*KeyError: 'no such model'"),
        ("break", "exited with status 0 without a response"),
        ("print('Loading...')", r"it wrote 'Loading\.\.\.', which is not a JSON object"),
        ("print('[1]')", "not a JSON object"),
        ('sys.stdout.buffer.write(b\'{"raw": "\\xff"}\\n\')', "not a JSON object"),
        ("print('x' * 2_000_000)", "within 1,048,576 bytes"),
        ("respond(raw); respond(raw)", "on 'Barre': the response is for 'Stowe'"),
        ("respond(raw, 'nonsense')", "nonsense"),
        ("print(json.dumps({'raw': raw}))", "neither `spans` nor `components`"),
        ("print('stuck', file=sys.stderr); time.sleep(60)", r"(?s)no response within the timeout of 1 s.*stuck"),
    ],
)
def test_protocol_error_is_reported_and_stops_processes(open_command, tmp_path, body, message):
    model = open_command(body, "#timeout=1" if "sleep" in body else "")
    with pytest.raises(InputError, match=message):
        model.parser.parse(["Stowe", "Barre"])
    assert not any(map(is_running, read_started_pids(tmp_path)))


def test_pending_responses_are_discarded_after_error(open_command):
    parser = open_command("respond(raw, 'nonsense' if raw == 'Bad' else country.lower())").parser
    with pytest.raises(InputError):
        parser.parse(["Bad", "Stowe"], ["", "VENUE"])
    assert parser.parse(["Stowe"], ["STREET"])[0].spans[0].tag == "street"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("command:", "names no program"),
        ("command:node 'open", "Check its quotes"),
        ("command:./no-such-program", "cannot be started"),
        ("command:node#copies=0", "from 1 to 64"),
        ("command:node#timeout=soon", "an integer"),
    ],
)
def test_invalid_command_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        open_model(name).parser.parse(["Stowe"])


@pytest.mark.parametrize("argument", ["new", "--weights=new/node_modules/@mailwoman/neural-weights-en-us/model.onnx"])
def test_bundle_argument_is_hashed_even_if_unsupported(open_command, tmp_path, argument):
    scope_directory = tmp_path / "new" / "node_modules" / "@mailwoman"
    make_bundle(scope_directory / "neural-weights-en-us", card={"requires": {"query_shape": "postal"}})
    make_overlay(scope_directory / "neural-weights-fr-fr")
    digests = open_command(arguments=f"--fast {argument} {'x' * 300}").digests
    assert {"model.onnx", "tokenizer.model"} <= digests.keys()
    assert ("neural-weights-fr-fr/model-card.json" in digests) == (argument == "new")


def test_command_approval_depends_on_onnx_file(project, mw_eval):
    (project.path / "replay.py").write_text(REPLAY_PROGRAM)
    (project.path / "step-9.onnx").write_bytes(b"weights")
    name = f"command:{shlex.quote(sys.executable)} -S replay.py step-9.onnx"
    first_verdict = project.run(candidate=name).verdict
    assert (first_verdict["approved"], first_verdict["candidate"]["kind"]) == (True, "command")
    assert mw_eval("verify", "mw-report", "--candidate", name, "--spec", "spec.yaml").ret == 0
    (project.path / "step-9.onnx").write_bytes(b"other weights")
    assert "changed: model.onnx" in "".join(
        mw_eval("verify", "mw-report", "--candidate", name, "--spec", "spec.yaml")[1:]
    )
    assert project.run(candidate=name).verdict["candidate"]["sha256"] != first_verdict["candidate"]["sha256"]


def has_exited(pid):
    """Return whether `pid` is gone or a zombie. A container may have no init process that reaps orphans."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_process_group_ends_when_run_is_signalled(tmp_path, signal_name):
    signal_number = getattr(signal, signal_name)
    (tmp_path / "parser.sh").write_text("sleep 60 & echo $$ $! > pids; mv pids started; wait")
    script = (
        "import signal; from pytest_mailwoman.parsers.models import open_model\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); open_model('command:sh parser.sh').parser.parse(['Stowe'])"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, start_new_session=True) as run:
        wait_until((tmp_path / "started").exists)
        os.killpg(run.pid, signal_number)
    assert run.returncode == -signal_number
    wait_until(lambda: all(map(has_exited, read_started_pids(tmp_path))))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_process_group_ends_when_program_exits_first(tmp_path):
    (tmp_path / "parser.sh").write_text("sleep 60 >/dev/null 2>&1 & echo $! > started")
    with pytest.raises(InputError, match="exited with status 0"):
        open_model("command:sh parser.sh", relative_to=tmp_path).parser.parse(["Stowe"])
    wait_until(lambda: all(map(has_exited, read_started_pids(tmp_path))))


@pytest.mark.parametrize(
    "body",
    [
        "sys.exit(str(sys.argv))",
        "sys.exit('x' * 497 + sys.argv[2] + '\\n' * 19 + 'x')",
        "print('x' * 195, sys.argv[2])",
        "respond(sys.argv[2])",
        "respond(raw, sys.argv[2])",
    ],
)
def test_quoted_output_is_redacted(open_command, body):
    with pytest.raises(InputError, match="--api-key REDACTED") as error_info:
        open_command(body, "--api-key SEKRET").parser.parse(["Stowe"])
    assert "SEK" not in str(error_info.value) and "RET" not in str(error_info.value)


def test_start_error_is_redacted():
    with pytest.raises(InputError, match="env NAME=VALUE") as error_info:
        open_model("command:TOKEN=SEKRET parser").parser.parse(["Stowe"])
    assert "SEKRET" not in str(error_info.value)


def test_command_key_is_not_stored_and_unredacted_verdict_verifies(project, mw_eval):
    (project.path / "replay.py").write_text(REPLAY_PROGRAM)
    name = f"command:env TOKEN=SEKRET {shlex.quote(sys.executable)} -S replay.py --api-key SEKRET SEKRET"
    run = project.run(candidate=name)
    paths = [run.junit_path, History().path, project.path / "looks.jsonl", *Path("mw-report").iterdir()]
    assert b"SEKRET" not in b"".join(path.read_bytes() for path in paths) + run.stdout.str().encode()

    verdict = load_verdict(Path("mw-report"))
    verdict = replace(verdict, candidate=replace(verdict.candidate, name=name, notes=(f"{name} has a note",)))
    Path("mw-report/verdict.json").write_bytes(verdict.to_json())
    History().add_run(verdict)
    verify_arguments = ("verify", "mw-report", "--candidate", name, "--spec", "spec.yaml")
    for arguments in (verify_arguments, ["history"], ["history", "--json"], ["errors"]):
        result = mw_eval(*arguments)
        assert (result.ret, "--api-key REDACTED" in result.out, "SEKRET" in result.out) == (0, True, False)


@pytest.mark.parametrize("front_end", ["pytest", "api"])
def test_process_ends_when_run_returns(project, front_end):
    (project.path / "replay.py").write_text("import os; print(os.getpid(), file=open('started', 'w'))" + REPLAY_PROGRAM)
    name = f"command:{shlex.quote(sys.executable)} -S replay.py"
    run = project.run(candidate=name) if front_end == "pytest" else evaluate("spec.yaml", name)
    assert run.verdict and not any(map(is_running, read_started_pids(project.path)))


def test_select_redacts_confirmation_command(project, mw_eval):
    selection_rows = [make_address(number, country) for country in ("US", "NO") for number in range(1001, 1051)]
    project.write_jsonl("selection.jsonl", selection_rows)
    project.write_jsonl("new.jsonl", make_predictions(make_addresses() + selection_rows))
    project.write_spec(selection="selection.jsonl")
    (project.path / "replay.py").write_text(REPLAY_PROGRAM)
    name = f"command:{shlex.quote(sys.executable)} -S replay.py --api-key SEKRET"
    result = mw_eval("select", name, f"{name}2", "--baseline", name, "--spec", "spec.yaml")
    assert (result.ret, "--mw-baseline=" in result.out, "SEKRET" in result.out + result.err) == (0, True, False)
    assert "is the same model" not in result.out + result.err
