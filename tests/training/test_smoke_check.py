import pytest

from tests.support.training import make_log_lines, make_training_config, write_smoke_files

SMOKE_SECTION = "evidence: {smoke: {log: train_log.csv, config: smoke.yaml, full_config: full.yaml}}"


@pytest.mark.parametrize(
    ("overrides", "verdict", "reason"),
    [
        ({}, "pass", ""),
        ({"lines": make_log_lines(lambda step: "nan")}, "fail", "Rule `finite`: The training loss is nan"),
        ({"smoke": make_training_config(lr_schedule="cosine")}, "insufficient_evidence", "Rule `schedule`"),
    ],
)
def test_smoke_check_decides_verdict(project, overrides, verdict, reason):
    write_smoke_files(project.path, **overrides)
    project.write_spec(SMOKE_SECTION)
    run = project.run()
    check = run.checks["evidence::smoke"]
    assert (run.verdict["verdict"], check["outcome"]) == (verdict, verdict)
    assert check["reason"].startswith(reason)
    assert set(check["details"]["sha256"]) == {"log", "config", "full_config"}


def test_shortened_smoke_approves_only_at_stated_max_steps(project):
    write_smoke_files(project.path)
    files = "log: train_log.csv, config: full.yaml, full_config: full.yaml"
    for setting in ("", "max_steps: 2000"):
        project.write_spec(f"evidence: {{smoke: {{{files}, {setting}}}}}")
        run = project.run()
        assert run.verdict["verdict"] == "insufficient_evidence"
        assert "`evidence.smoke.max_steps`" in run.checks["evidence::smoke"]["reason"]
    project.write_spec(f"evidence: {{smoke: {{{files}, max_steps: 400}}}}")
    assert project.run().verdict["verdict"] == "pass"


def test_smoke_check_without_log_is_insufficient_evidence(project):
    project.write_spec(SMOKE_SECTION)
    run = project.run()
    assert run.verdict["verdict"] == "insufficient_evidence"
    assert "There is no log at" in run.checks["evidence::smoke"]["reason"]
