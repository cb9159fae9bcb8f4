import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import unprivileged
from tests.support.brokers import ROOT, policy_for
from tests.support.processes import BIN
from tests.support.tokens import KEY
from tests.support.upstream import CA

_AS_NOBODY = f"import sys; sys.path.append({str(ROOT)!r}); from tests.support.unprivileged import main; main(sys.argv[1:])"


class Runs:
    """`egress-broker run`, as a user without privileges. `work` is the working directory, inside `top`."""

    def __init__(self, top):
        self.top, self.work, self.processes = top, top / "work", []
        self.user = os.geteuid() or unprivileged.NOBODY
        self.write("../upstream-ca.pem", CA.pem.decode())
        self.write("../home/.ssh/id", "the home folder")
        self.work.mkdir(exist_ok=True)
        self.policy()

    def write(self, name, text, mode=0o644):
        file = Path(os.path.normpath(self.work / name))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return file

    def policy(self, *ports, name="../policy.yaml", **sections):
        content = policy_for(*ports, **sections)
        content["network"]["ca_file"] = str(self.top / "upstream-ca.pem")
        self.policy_file = self.write(name, yaml.safe_dump(content))

    def start(self, *command, options=(), env=(), program=(BIN / "egress-broker",), **popen):
        line = [*program, "run", "--policy", self.policy_file, *options, "--", *command]
        if self.user != os.geteuid():
            subprocess.run(["chown", "-hR", f"{self.user}:{self.user}", self.top], check=True)
            tools = [
                Path(found).resolve().parents[1] for found in map(shutil.which, ("node", "java")) if found
            ]
            needed = [Path(sys.base_prefix).resolve(), ROOT, sys.prefix, self.top, *tools]
            line = [sys.executable, "-I", "-S", "-c", _AS_NOBODY, *needed, "--", *line]
        environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(self.top / "home"), "KEY": KEY}
        environment |= (
            {"PYTHONPATH": os.environ["PYTHONPATH"]} if "PYTHONPATH" in os.environ else {}
        )  # for the canary
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        popen = {"cwd": self.work, "start_new_session": True, **streams, **popen}
        self.processes.append(subprocess.Popen(line, env=environment | dict(env), text=True, **popen))
        return self.processes[-1]

    def __call__(self, *command, input=None, **options):
        process = self.start(*command, **options, **({} if input is None else {"stdin": subprocess.PIPE}))
        out, errors = process.communicate(input, timeout=90)
        assert KEY not in out + errors
        assert 'File "' + str(ROOT / "broker") not in errors, errors
        return subprocess.CompletedProcess(command, process.returncode, out, errors)

    def sh(self, script, **options):
        return self("sh", "-c", script, **options)

    def attempts(self, statements, **options):
        """Runs each statement in the sandbox. Gives the names of those that raised no OSError."""
        script = (
            "import ctypes, fcntl, json, os, socket, subprocess, sys\nfrom pathlib import Path\nworked = []\n"
            "for name, statement in json.load(sys.stdin).items():\n"
            "    try: exec(statement)\n    except OSError: pass\n    else: worked.append(name)\n"
            "print(json.dumps(worked))"
        )
        result = self(sys.executable, "-c", script, input=json.dumps(statements), **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


@pytest.fixture
def run(tmp_path):
    if sys.platform != "linux":
        pytest.skip("namespaces are Linux's")
    runs = Runs(tmp_path)
    yield runs
    for process in runs.processes:
        process.kill()
        process.wait()
