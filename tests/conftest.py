import contextlib
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import redis
import yaml

from tests.support.brokers import Broker, eventually, policy_for
from tests.support.hosts import Host
from tests.support.processes import BIN, clean_environment, complete
from tests.support.upstream import Upstream

# A shell ignores it in a background job, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def start(tmp_path_factory):
    """Starts brokers, and afterwards checks that none logged a secret or an unexpected traceback."""
    brokers = []

    def start(policy, *arguments, directory=None, **options):
        brokers.append(Broker(directory or tmp_path_factory.mktemp("broker"), policy, *arguments, **options))
        return brokers[-1]

    yield start
    with contextlib.ExitStack() as stack:
        for broker in brokers:
            stack.callback(broker.stop)
    for broker in brokers:
        assert "Traceback" not in broker.log or "--addon" in broker.arguments, broker.log


@pytest.fixture
def serve_upstream():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Upstream(**options)))


@pytest.fixture
def upstream(serve_upstream):
    return serve_upstream()


@pytest.fixture
def api(upstream):
    return f"api.test:{upstream.port}"


@pytest.fixture
def broker(start, upstream):
    return start(policy_for(upstream.port))


@pytest.fixture
def program():
    """The path of another project's program. Without it the test is skipped, except in CI."""

    def find(name):
        found = shutil.which(name)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return found

    return find


@pytest.fixture
def cli(tmp_path):
    """Runs the installed command in a temporary folder."""

    def cli(*arguments, input=None, **environment):
        result = complete(
            [BIN / "egress-broker", *arguments], tmp_path, clean_environment(**environment), input
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return cli


@pytest.fixture
def write(tmp_path):
    """Writes a file in that folder. Keywords make a policy."""

    def write(name, text=None, **sections):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(yaml.safe_dump({"version": 1, **sections}, sort_keys=False) if text is None else text)
        return file

    return write


@pytest.fixture
def start_host(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("host needs Linux")
    with contextlib.ExitStack() as stack:

        def start_host(*arguments, **options):
            host = Host(tmp_path_factory.mktemp("host"), *arguments, **options)
            stack.callback(host.stop)
            return host

        yield start_host


@pytest.fixture
def store(program, tmp_path):
    """Valkey or Redis."""
    command = [
        shutil.which("valkey-server") or program("redis-server"),
        "--port",
        "0",
        "--save",
        "",
        "--unixsocket",
        "store",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        try:
            eventually((tmp_path / "store").exists)
            with redis.Redis(unix_socket_path=str(tmp_path / "store")) as client:
                yield SimpleNamespace(
                    process=process, client=client, options=["--store", f"unix://{tmp_path}/store"]
                )
        finally:
            process.kill()
