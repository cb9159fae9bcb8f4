"""Extensions for tests, and a host that serves them."""

import hashlib
import sys
import zipfile

import yaml

from tests.support.hosts import Host
from tests.support.tokens import KEY

# One program is every tool and CLI. As a tool it runs input["do"]; as a CLI it sends each argument, `METHOD URL [BODY]`.
# An argument `+NAME:VALUE` is a header for those that follow.
PROGRAM = """
import json, os, sys, time, urllib.error, urllib.request
import egress_tool

def send(method, url, body=None, headers={}):
    request = urllib.request.Request(url, body and body.encode(), headers, method=method)
    return urllib.request.urlopen(request).read().decode()

def tool(given):
    scope = {"given": given, "output": {}, **globals()}
    try:
        exec(given.get(sys.argv[1], ""), scope)
    except urllib.error.HTTPError as error:
        raise egress_tool.failure_from(error)
    return scope["output"]

if sys.argv[1] == "cli":
    headers = {}
    for line in sys.argv[2:]:
        if line[0] == "+":
            headers.update([os.path.expandvars(line[1:]).split(":", 1)])
            continue
        try:
            print(send(*os.path.expandvars(line.lstrip("-")).split(" ", 2), headers=headers) if " " in line else sys.stdin.read())
        except urllib.error.HTTPError:
            if line[0] != "-":
                raise
else:
    egress_tool.serve(tool)
"""
# It stands for a hypervisor and a guest: a relay from the guest's port to the socket, and then the job.
LAUNCHER = """
import asyncio, json, os, shutil
os.chdir(folder := os.environ["EGRESS_CALL_DIR"])

async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def relay(reader, writer):
    other_reader, other_writer = await asyncio.open_unix_connection("proxy.sock")
    await asyncio.gather(copy(reader, other_writer), copy(other_reader, writer), return_exceptions=True)

async def main():
    port = (await asyncio.start_server(relay, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    job = json.loads(open(f"{folder}/job.json").read().replace(":3128", f":{port}").replace("/etc/egress-broker", folder))
    open(f"{folder}/started", "w").close()
    environment = job["environment"] | {"PATH": os.environ["PATH"], "IN_A_GUEST": "1"}
    guest = await asyncio.create_subprocess_exec(*job["command"], cwd=f"{folder}/extension", env=environment)
    os._exit(await guest.wait())

asyncio.run(main())
"""
PYTHON = ["python3", "-S", "program.py"]
ALL = {"tools": ["*"]}


def manifest_for(port, **sections):
    tools = {
        "do": {"command": [*PYTHON, "do"]},
        "checked": {"command": [*PYTHON, "do"], "check": [*PYTHON, "check"]},
        "platform": {"command": [*PYTHON, "do"], "platformOperations": ["files"]},
        "shell": {"command": ["sh", "-c", 'eval "$(sed \'s/^"//; s/"$//\')"']},
    }
    return {
        "version": 1,
        "egress": [f"api.test:{port}"],
        "credential": {"env": "TOKEN"},
        "tools": tools,
        **sections,
    }


def cli_for(port, cli=(), **sections):
    return manifest_for(port, **{"clis": {"tk": {"command": [*PYTHON, "cli"], **dict(cli)}}, **sections})


def write_tools(directory, extensions, **sections):
    """Each extension is its manifest, and the operator's settings."""
    listed = {}
    for name, (manifest, settings) in extensions.items():
        with zipfile.ZipFile(file := directory / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.yaml", yaml.safe_dump(manifest))
            archive.writestr("program.py", PROGRAM)
        pinned = {"archive": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        listed[name] = (
            pinned | {"credential": {"from": {"env": "KEY"}}, "reviewed": True, "tier": "managed"} | settings
        )
    (directory / "launcher.py").write_text(LAUNCHER)
    catalog = {"version": 1, "extensions": listed, "cli_tier": "managed", **sections}
    (directory / "tools.yaml").write_text(yaml.safe_dump(catalog))
    return {name: each["sha256"] for name, each in listed.items()}


MICROVM = {"command": [sys.executable, "launcher.py"]}


class CallHost(Host):
    def __init__(self, directory, extensions, *arguments, sections=(), environment=(), **options):
        self.digests = write_tools(directory, extensions, **dict(sections))
        arguments = ["--tools", "tools.yaml", "--ledger", "calls.db", *arguments]
        super().__init__(directory, *arguments, environment={"KEY": KEY, **dict(environment)}, **options)

    def call(self, tool, input=None, run=(), **more):
        body = {"tool": tool, "input": {"do": input} if isinstance(input, str) else input or {}}
        return self.ask("POST", "/calls", body | {"run": ALL | dict(run), **more})

    def shell(self, extension, script, **more):
        return self.ask("POST", "/calls", {"tool": f"{extension}/shell", "input": script, "run": ALL, **more})

    def cli(self, extension, *args, run=(), stdin="", **more):
        body = {"cli": f"{extension}/tk", "input": {"args": args, "stdin": stdin}, "run": ALL | dict(run)}
        return self.ask("POST", "/calls", body | more)

    def decide(self, held, approve=True):
        decision = {"approve": approve, "request": held.pending["request"]}
        return self.ask("POST", f"/calls/{held.metadata['callId']}/decision", decision)

    def grant_for(self, extension, **more):
        return self.ask("POST", "/grants", {"artifact": self.digests[extension], **more}).id

    def record_of(self, answer):
        return next(
            record for record in self.records() if record["requestId"] == answer.metadata["requestId"]
        )
