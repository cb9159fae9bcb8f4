"""`make canary`: after each test, searches all that the broker let out for the secrets that it held.

A tap in every broker process copies what goes to a sandbox or to a temporary file. Logs, audit records, ledgers,
a last scrape of the metrics and the output of every command are read from outside.
"""

import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.canary.search import leaks_in
from tests.support.brokers import Broker
from tests.support.hosts import Host

_WRITTEN = ("log", "audit*", "calls.jsonl", "calls.db*")
# In these the sandbox itself uploads the secret, which is spooled like any other body.
_SENT_BY_THE_SANDBOX = {("test_a_spilled_upload_is_checked_whole_and_filled", "temporary")}
_searched = Counter()


@pytest.fixture(scope="session", autouse=True)
def taps(tmp_path_factory):
    """The folder that the copies go to. Anybody may write there, since `run` is tested as nobody."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        top, communicate = Path(name), subprocess.Popen.communicate
        for folder in (top, top / "site", top / "copies"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777 if folder.name == "copies" else 0o755)
        shutil.copy(Path(__file__).with_name("tap.py"), top / "site/sitecustomize.py")
        patch.setenv("EGRESS_TEST_FRESH", "1")
        patch.setenv("PYTHONPATH", str(top / "site"), prepend=os.pathsep)

        def keep(kind, data):
            (top / f"copies/{kind}-{os.urandom(8).hex()}").write_bytes(
                data.encode(errors="replace") if isinstance(data, str) else data
            )

        def tapped(process, *arguments, **options):
            outputs = communicate(process, *arguments, **options)
            if "http-backend" not in process.args:  # which is the upstream
                for output in filter(None, outputs):
                    keep("output", output)
            return outputs

        def scraping(stop):
            def scrape_and_stop(broker):
                if broker.process.poll() is None and hasattr(broker, "admin_port"):
                    keep("metrics", broker.admin("/metrics")[1])
                stop(broker)

            return scrape_and_stop

        patch.setattr(subprocess.Popen, "communicate", tapped)
        for kind in (Broker, Host):
            patch.setattr(kind, "stop", scraping(kind.stop))
        yield top / "copies"


@pytest.fixture(scope="session")
def sizes():
    return {}


@pytest.fixture(autouse=True)
def canary(request, taps, sizes, tmp_path_factory):
    earlier = set(tmp_path_factory.getbasetemp().iterdir())
    yield
    found, searched = [], Counter()
    fresh = set(tmp_path_factory.getbasetemp().iterdir()) - earlier
    logs = [file for folder in fresh for name in _WRITTEN for file in folder.glob(name)]
    # A broker that several tests share was started before this one.
    logs += [
        file
        for folder in earlier
        if (folder / "state").is_dir()
        for name in _WRITTEN
        for file in folder.glob(name)
    ]
    for file in [*taps.iterdir(), *logs]:
        if file.is_file() and not file.is_symlink() and sizes.get(file) != (size := file.stat().st_size):
            kind = file.name.partition("-")[0] if file.parent == taps else "logs"
            searched[kind] += size
            if (request.node.name, kind) not in _SENT_BY_THE_SANDBOX:
                found += [f"{spelling} in {kind}" for spelling in leaks_in(file)]
            file.unlink() if file.parent == taps else sizes.update({file: size})
    request.node.user_properties.append(("canary", dict(searched)))
    assert not found


def pytest_runtest_logreport(report):
    if report.when == "teardown":
        _searched.update(dict(report.user_properties).get("canary", {}))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        "Searched " + ", ".join(f"{kind}: {size / 1e6:,.1f} MB" for kind, size in sorted(_searched.items()))
    )
