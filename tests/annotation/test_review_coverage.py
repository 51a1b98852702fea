"""Only a complete review of the same two models makes corrected labels count."""

from pytest_mailwoman.collection.manifest import LabelRevision, list_partial_reviews


def make_revision(reviewed_all, *models):
    return LabelRevision("v1", "", "", [], reviewed_all=reviewed_all, reviewed_models=models)


def test_list_partial_reviews_keeps_those_of_other_models():
    first, second, unknown = make_revision(False, "a", "b"), make_revision(False, "c", "b"), make_revision(None)
    assert list_partial_reviews([unknown, first, second]) == [unknown, first, second]
    assert list_partial_reviews([unknown, first, second, make_revision(True, "c", "b")]) == [first]
    assert list_partial_reviews([make_revision(True, "a", "b"), first]) == [first]
