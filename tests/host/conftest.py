import pytest

from tests.support.hosts import grant_policy


@pytest.fixture
def host(start_host):
    return start_host()


@pytest.fixture
def policy(upstream):
    return grant_policy(upstream.port)
