import contextlib
import sys

import pytest

from tests.support.calls import CallHost, manifest_for


@pytest.fixture
def start_calls(tmp_path_factory, upstream):
    """By default with one extension, `x`."""
    if sys.platform != "linux":
        pytest.skip("calls need Linux")
    with contextlib.ExitStack() as stack:

        def start_calls(extensions=None, *arguments, directory=None, **options):
            extensions = extensions or {"x": (manifest_for(upstream.port), {})}
            host = CallHost(directory or tmp_path_factory.mktemp("calls"), extensions, *arguments, **options)
            stack.callback(host.stop)
            return host

        yield start_calls
