import pytest

from tests.support.workers import make_worker_patch_env, start_socket_worker, start_ssh_server

CRASH_ONCE_PATCH = """
original_parse = BundleParser.parse
def parse(parser, texts):
    try:
        os.mkdir({marker!r})
    except FileExistsError:
        return original_parse(parser, texts)
    os._exit(1)
BundleParser.parse = parse
"""
LOG_TEXTS_PATCH = """
original_parse = BundleParser.parse
def parse(parser, texts):
    with open(f"{directory}/{{os.getpid()}}.texts", "a") as log:
        log.writelines(f"{{parser.bundle.sha256}} {{text}}\\n" for text in texts)
    return original_parse(parser, texts)
BundleParser.parse = parse
"""
OTHER_RUNTIME_PATCH = """
BundleParser.cache_key = "another runtime"
BundleParser.compute_fingerprint = lambda parser: "other logits"
BundleParser.parse = lambda parser, texts: 1 / 0
"""


@pytest.fixture
def serial_run(bundles):
    run = bundles.run("--mw-no-cache")
    assert run.verdict["approved"]
    return run


def assert_matches_serial_run(run, serial_run):
    assert (run.ret, run.verdict["approved"]) == (0, True)
    assert (run.verdict["checks"], run.junit_outcomes) == (serial_run.verdict["checks"], serial_run.junit_outcomes)
    assert run.verdict["run"]["inferred"] == 1998


def build_xdist_options(*workers):
    return ["--dist=load", *(f"--tx={worker}" for worker in workers)]


@pytest.mark.parametrize("dist", ["load", "loadfile"])
def test_workers_split_one_country_without_duplicate_inference(bundles, serial_run, tmp_path, monkeypatch, dist):
    for name, value in make_worker_patch_env(tmp_path, LOG_TEXTS_PATCH.format(directory=tmp_path)).items():
        monkeypatch.setenv(name, value)
    assert_matches_serial_run(bundles.run("-n2", f"--dist={dist}", subprocess=True), serial_run)
    texts_by_worker = [log.read_text().splitlines() for log in tmp_path.glob("*.texts")]
    assert len(texts_by_worker) == 2
    assert sum(map(len, texts_by_worker)) == len({line for texts in texts_by_worker for line in texts}) == 1998


def test_socket_workers_need_no_project_files(bundles, serial_run, tmp_path):
    with start_socket_worker(tmp_path / "a") as first_worker, start_socket_worker(tmp_path / "b") as second_worker:
        run = bundles.run(*build_xdist_options(first_worker, second_worker))
    assert_matches_serial_run(run, serial_run)
    assert not run.verdict["run"]["notes"]


def test_lost_socket_worker_does_not_change_results(bundles, serial_run, tmp_path):
    crash_env = make_worker_patch_env(tmp_path / "patch", CRASH_ONCE_PATCH.format(marker=str(tmp_path / "died")))
    with (
        start_socket_worker(tmp_path / "a", crash_env) as first_worker,
        start_socket_worker(tmp_path / "b") as second_worker,
    ):
        run = bundles.run(*build_xdist_options(first_worker, second_worker))
    assert_matches_serial_run(run, serial_run)
    run.stdout.fnmatch_lines(["*worker gw0 was lost, so its share was inferred elsewhere*"])


def test_worker_with_different_fingerprint_is_dropped(bundles, serial_run, tmp_path):
    with start_socket_worker(tmp_path / "a", make_worker_patch_env(tmp_path / "patch", OTHER_RUNTIME_PATCH)) as worker:
        run = bundles.run(*build_xdist_options(worker))
    assert_matches_serial_run(run, serial_run)
    run.stdout.fnmatch_lines(["*worker gw0 has a runtime or CPU that gives other answers*"])


@pytest.mark.real
@pytest.mark.parametrize("kill_one", [False, True])
def test_ssh_workers(bundles, serial_run, tmp_path, kill_one):
    env = (
        make_worker_patch_env(tmp_path / "patch", CRASH_ONCE_PATCH.format(marker=str(tmp_path / "died")))
        if kill_one
        else {}
    )
    with start_ssh_server(tmp_path / "ssh") as host:
        host = host.replace("python=", "python=env " + "".join(f"{name}={value} " for name, value in env.items()))
        run = bundles.run(*build_xdist_options(host, host))
    assert_matches_serial_run(run, serial_run)
    assert (tmp_path / "died").exists() == bool(run.verdict["run"]["notes"]) == kill_one


def test_model_error_on_worker_is_usage_error(bundles):
    (bundles.path / "new" / "model.onnx").write_bytes(b"not a model")
    run = bundles.run("-n2")
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines(["ERROR: *model.onnx*"])
