import pytest

from tests.support.bundles import make_bundle


def test_explain_prints_tokens_channels_labels_and_spans_for_bundle(mw_eval, tmp_path):
    bundle = make_bundle(tmp_path / "bundle", {"Stowe": "locality", "05672": "postcode"}, channels=["anchor"])
    exit_code, stdout, _ = mw_eval("explain", bundle, "Stowe 05672")
    rows = {line.split()[0]: line.split()[1:] for line in stdout.splitlines() if line}
    assert exit_code == 0
    assert rows["▁Stowe"][1:4] == ["0-5", "B-locality", "B-locality"]
    assert rows["▁05672"][5].startswith("anchor[")
    assert rows["postcode"][:2] == ["05672", "6-11"]


def test_explain_prints_spans_for_non_bundle_model(mw_eval, project):
    exit_code, stdout, stderr = mw_eval("explain", "new.jsonl", "7 Millh Lane, Stowe 05672")
    assert (exit_code, stdout.splitlines()[2].split()) == (0, ["street", "Millh", "Lane", "2-12", "-"])
    assert "not a bundle" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["a" * 100_000], "over the limit"), (["\udcff"], "not UTF-8"), (["a", "--country", "FR"], "--spec")],
)
def test_explain_rejects_invalid_input(mw_eval, project, arguments, message):
    exit_code, _, stderr = mw_eval("explain", "new.jsonl", *arguments)
    assert exit_code == 4
    assert message in stderr
