import pytest

from tests.support.upstream import UpstreamRelease


@pytest.fixture
def release(project):
    return UpstreamRelease(project)
