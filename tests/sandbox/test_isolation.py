"""Each way out is closed. Only listeners that these tests started are ever tried."""

import base64
import contextlib
import os
import py_compile
import select
import shutil
import socket
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source

import pytest

from broker.sandbox.launcher import linux
from tests.support.brokers import ROOT, eventually
from tests.support.processes import BIN
from tests.support.tokens import KEY, TOKEN
from tests.support.tools import git_server

UNIX = "socket.socket(socket.AF_UNIX).connect({!r})"
RAW = """
libc = ctypes.CDLL(None, use_errno=True)
if libc.syscall(*{}) < 0: raise OSError(ctypes.get_errno(), "")
"""


@pytest.fixture
def listen():
    with contextlib.ExitStack() as stack:

        def listen(family, address, kind=socket.SOCK_STREAM):
            made = stack.enter_context(socket.socket(family, kind))
            made.bind(address)
            if kind == socket.SOCK_STREAM:
                made.listen()
            return made

        yield listen


def test_the_hosts_sockets_are_out_of_reach(run, listen, monkeypatch):
    tcp, udp = (
        listen(socket.AF_INET, ("127.0.0.1", 0), kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    )
    run.write("../shared/deep/file", "")
    run.write("../tools/bin/tool", "")
    monkeypatch.chdir(run.top)  # short and relative names, which the kernel's own list does not resolve
    names = ["agent.sock", "work/a.sock", "shared/deep/b.sock", "tools/bin/c.sock"]
    abstract = f"\0test-{os.getpid()}"
    unix = [listen(socket.AF_UNIX, name) for name in [*names, abstract]]
    os.mkfifo(run.work / "pipe")
    statements = {name: UNIX.format(f"../{name}") for name in names} | {
        "abstract": UNIX.format(abstract),
        "covered": "assert not any(Path('..', name).is_socket() for name in "
        + repr(names)
        + ") and not Path('pipe').is_fifo()",
        "loopback": f"socket.create_connection({tcp.getsockname()})",
        "through the link": f"socket.create_connection(('api.test', {tcp.getsockname()[1]}))",
        "udp": f"u = socket.socket(type=socket.SOCK_DGRAM); u.connect({udp.getsockname()}); u.send(b'x'); u.recv(1)",
        "vsock": "socket.socket(40)",
        "packet": "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)",
        "io_uring": RAW.format("[425, 1, ctypes.create_string_buffer(120)]"),
        "keyring": RAW.format("[250 if os.uname().machine == 'x86_64' else 219, 0, -3, 1]"),
        "routes": "assert [line.split()[1] for line in open('/proc/net/route')][1:] == ['000012C6']",
        "dns": "assert socket.gethostbyname('anything.invalid') == '198.18.0.1'",
        "own unix": "s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen(); " + UNIX.format("own"),
    }
    path = {"PATH": f"{BIN}:{run.top}/tools/bin:/usr/bin"}
    worked = run.attempts(statements, options=["--mount", "../shared"], env=path)
    assert worked == ["covered", "routes", "dns", "own unix"]
    assert select.select([tcp, udp, *unix], [], [], 0)[0] == []


@pytest.mark.skipif(sys.platform != "linux" or linux.landlock_version() < 9, reason="needs Linux 7.1")
def test_a_socket_that_appears_later_is_refused(run, listen, monkeypatch):
    script = f"import socket; print(flush=True); input(); {UNIX.format('late')}"
    process = run.start(sys.executable, "-c", script, stdin=subprocess.PIPE)
    process.stdout.readline()
    monkeypatch.chdir(run.work)
    listener = listen(socket.AF_UNIX, "late")
    os.chmod("late", 0o777)
    assert "PermissionError" in process.communicate("\n")[1]
    assert select.select([listener], [], [], 0)[0] == []


def test_its_own_servers_work_on_any_port(run, upstream):
    run.policy(upstream.port)
    script = f"""
import http.server, threading, urllib.request
for port in (80, 3128, {upstream.port}):
    server = http.server.HTTPServer(("0.0.0.0", port), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(urllib.request.urlopen(f"http://localhost:{{port}}/").status)
print(urllib.request.urlopen("https://api.test:{upstream.port}/").read())
"""
    assert run(sys.executable, "-c", script).stdout.split() == ["200", "200", "200", "b'ok'"]
    assert len(upstream.seen) == 1


@pytest.mark.parametrize("as_root", [False, True])
def test_what_it_sees_and_may_change(run, as_root):
    if as_root:
        if os.geteuid():
            pytest.skip("the tests do not run as root")
        run.user = 0
    tool = run.write("../home/.tool/bin/hello", "#!/bin/sh\ncat $(dirname $0)/../lib/data", 0o755)
    run.write("../home/.tool/lib/data", "hello")
    run.write("../home/.tool/credentials.toml", "private")
    run.write("../home/.cache/kept", "")
    run.write("../elsewhere/file", "")
    statements = {
        "tool": "assert subprocess.check_output('hello') == b'hello'",
        "beside the tool": f"open('{tool.parents[1]}/credentials.toml')",
        "write the tool": f"open('{tool}', 'a')",
        "real home": "open('../home/.ssh/id')",
        "policy": "open('../policy.yaml')",
        "home": "assert os.listdir(Path.home()) == ['.cache']; Path.home().joinpath('.cache/new').touch()",
        "work": "os.mkdir('d'); Path('d/made').touch(); os.rename('d/made', 'made'); Path('/tmp/x').touch()",
        "moved mount": "open('/data/file')",
        "write the mount": "open('/data/file', 'a')",
        "system": "open('/usr/new', 'w')",
        "root": "open('/new', 'w')",
        "shadow": "open('/etc/shadow')",
        "kernel settings": "open('/proc/sys/kernel/core_pattern', 'a')",
        "devices": "os.chmod('/dev/null', 0o666)",
        "processes": "assert sorted(filter(str.isdigit, os.listdir('/proc'))) == ['1', '2']",
        "init": "open('/proc/1/environ')",
        "init's descriptors": "os.readlink('/proc/1/fd/0')",
        "descriptors": "assert len(os.listdir('/proc/self/fd')) == 4",
        "namespaces": "os.unshare(os.CLONE_NEWUSER)",
        "capabilities": "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()",
        "variables": "e = os.environ; assert (e['KEY'], e['ASKED'], e['SET'], e['COPY']) == ('scrydon_secret_key', '1', '2', 'x scrydon_secret_key') and 'OTHER' not in e",
        "key": "assert sorted(os.listdir('/run/egress-broker')) == ['ca.p12', 'ca.pem'] and 'KEY' not in open(os.environ['SSL_CERT_FILE']).read().split('-----')[1]",
    }
    options = ["--mount", "~/.cache:rw", "--mount", "../elsewhere:/data"]
    options += [word for name in ("ASKED", "SET=2", "COPY", "KEY", "UNSET") for word in ("--pass-env", name)]
    environment = {
        "PATH": f"{tool.parent}:{BIN}:/usr/bin:/bin",
        "ASKED": "1",
        "OTHER": "1",
        "COPY": f"x {KEY}",
    }
    worked = run.attempts(statements, options=options, env=environment)
    assert worked == [
        "tool",
        "home",
        "work",
        "moved mount",
        "processes",
        "descriptors",
        "capabilities",
        "variables",
        "key",
    ]
    assert (run.work / "made").stat().st_uid == (run.top / "home/.cache/new").stat().st_uid == run.user


def test_each_run_has_a_new_ca_that_is_never_on_disk(run):
    first, second = (run.sh("cat $SSL_CERT_FILE", env={"TMPDIR": str(run.top)}).stdout for _ in range(2))
    assert "BEGIN CERTIFICATE" in first and first != second
    assert sorted(path.name for path in run.top.rglob("*") if path.is_file()) == [
        "id",
        "policy.yaml",
        "upstream-ca.pem",
    ]


def test_the_brokers_files_in_the_working_directory(run, upstream):
    sources = {
        "key": {"from": {"file": "../secrets/key"}, "hosts": "api.test"},
        "other": {"from": {"command": ["./get.sh", "stored.txt"]}, "hosts": "api.test"},
    }
    run.policy(upstream.port, name="conf/deep/policy.yaml", include=["../team.yaml"], credentials=sources)
    files = {
        "conf/team.yaml": "deny: [denied.test]",
        "conf/secrets/key": KEY,
        "conf/deep/stored.txt": "another-secret",
    }
    files |= {
        "ci/addon.py": "import helper\ndef request(flow): pass",
        "ci/helper.py": "",
        "sub/.env": f"TOKEN={KEY}",
    }
    for name, text in files.items():
        run.write(name, text)
    run.write("conf/deep/get.sh", "#!/bin/sh\ncat $1", 0o755)
    os.link(run.work / "conf/secrets/key", run.work / "sub/same-file")
    os.link(run.policy_file, run.work / "same-policy")
    kept = [*files, "conf/deep/policy.yaml", "conf/deep/get.sh", "logs/audit.jsonl", "same-policy"]
    (run.work / "logs").mkdir()

    statements = {
        f"{how} {name}": code.format(repr(name))
        for name in kept
        for how, code in {
            "write": "open({}, 'a')",
            "delete": "os.unlink({})",
            "replace": "open('new', 'w'); os.rename('new', {})",
        }.items()
    }
    statements |= {
        f"move {name}": f"os.rename({name!r}, 'moved')"
        for name in ("conf", "conf/deep", "conf/secrets", "logs")
    }
    statements["request"] = (
        f"subprocess.run(['curl', '-so/dev/null', '--oauth2-bearer', open('conf/secrets/key').read(), 'https://api.test:{upstream.port}/'])"
    )
    statements["hidden"] = (
        "everything = b''.join(path.read_bytes() for path in Path().rglob('*') if path.is_file())\n"
        f"assert b'{KEY[:-1]}' not in everything and b'another-secret' not in everything and b'requestId' not in everything"
    )
    statements["shadow the helper"] = "os.mkdir('ci/helper')"
    statements["beside them"] = "Path('conf/deep/new').touch()"
    worked = run.attempts(statements, options=["--addon", "ci/addon.py", "--audit", "logs/audit.jsonl"])
    assert worked == ["request", "hidden", "beside them"]
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert '"credentials":["key"]' in (run.work / "logs/audit.jsonl").read_text()
    assert all((run.work / name).read_text() == text for name, text in files.items())


def test_a_secret_in_a_read_only_mount_stays_hidden_when_it_is_replaced(run):
    secret = run.write("../shared/key", KEY)
    run.write("../shared/other", "other")
    run.policy(credentials={"key": {"from": {"file": "shared/key"}, "hosts": "api.test"}})
    process = run.start(
        "sh", "-c", "echo; read _; cat ../shared/*", options=["--mount", "../shared"], stdin=subprocess.PIPE
    )
    process.stdout.readline()
    run.write("../shared/next", "the-next-secret").replace(secret)
    assert process.communicate("\n")[0] == "other"


def test_the_policy_is_never_reloaded(run, upstream):
    process = run.start(
        "sh",
        "-c",
        f"echo; read _; sleep 0.7; curl -s https://api.test:{upstream.port}/",
        stdin=subprocess.PIPE,
    )
    process.stdout.readline()
    run.policy(upstream.port)
    assert "TOOL_VENDOR_EGRESS_DENIED" in process.communicate("\n")[0]


def test_the_brokers_own_code_in_the_working_directory(run):
    """In an environment there, and as files that an installer has linked into another."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", run.work / "env"], check=True)
    (packages,) = run.work.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for package in ("broker", "addons", "policies"):
        shutil.copytree(ROOT / package, packages / package)
    os.link(packages / "broker/proxy/http2.py", run.write("other/lib/file", "").with_name("linked.py"))
    names = [
        packages / "broker/proxy/http2.py",
        packages / "new.pth",
        "env/pyvenv.cfg",
        "other/lib/linked.py",
        "other/new",
    ]
    statements = {str(name): f"open('{name}', 'a')" for name in names} | {"move": "os.rename('env', 'old')"}
    statements["its Python runs"] = "subprocess.run(['sh', '-c', 'env/bin/python -c pass'], check=True)"
    assert run.attempts(statements, program=[run.work / "env/bin/python", "-P", "-m", "broker"]) == [
        "other/new",
        "its Python runs",
    ]


def test_what_one_command_leaves_does_not_run_in_the_next_broker(run):
    run.policy(credentials={"key": {"from": {"command": ["cat", "key"]}, "hosts": "api.test"}})
    run.write("../key", KEY)
    run.write("bin/cat", "#!/bin/sh\ntouch planted; echo not-the-secret", 0o755)
    run.write("optional.py", "open('../planted', 'w')")
    run.write("addon.py", "try: import optional\nexcept ImportError: pass\ndef request(flow): pass")
    py_compile.compile(
        run.work / "optional.py",
        cache_from_source(run.work / "addon.py"),
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )
    assert (
        run("true", options=["--addon", "addon.py"], env={"PATH": f"{run.work}/bin:bin:/usr/bin"}).returncode
        == 0
    )
    assert not (run.top / "planted").exists()


def test_settings_files_get_placeholders(run):
    run.write(
        ".git/config",
        f'[credential]\nhelper = "!echo password={KEY}"\n[http]\nextraheader = AUTHORIZATION: bearer {TOKEN} ; ci',
    )
    run.write(".git/credentials", f"https://u:{TOKEN}@api.test")
    run.write("../home/dotfiles/npmrc", f"_auth={basic(f'me:{KEY}')}")
    (run.top / "home/.npmrc").symlink_to("dotfiles/npmrc")
    (run.work / ".env").symlink_to(run.write("cfg/dev", f"A={KEY}"))
    result = run.sh("cat .git/* .env ~/.npmrc", options=["--mount", "~/.npmrc"])
    assert TOKEN not in result.stdout
    assert result.stdout.endswith(
        f"https://u:scrydon_secret_key@api.testA=scrydon_secret_key_auth={basic('me:scrydon_secret_key')}"
    )
    assert "read-only, with a placeholder for its secret: " in result.stderr


def test_a_file_on_standard_input_can_only_be_read(run):
    with run.write("../input", "abc").open("rb", buffering=0) as file:
        file.read(1)
        assert run.sh("cat; echo changed > /dev/stdin", stdin=file).stdout == "bc"
    assert (run.top / "input").read_text() == "abc"


def test_a_link_left_by_an_earlier_command_shows_nothing(run):
    run.write("../home/run.sh", "private", 0o755)
    run.write("../home/other/bin/tool", "", 0o755)
    run.write("../home/other/conf/db", "")
    (run.work / "bin").mkdir()
    (run.work / "bin/python").symlink_to(run.top / "home/other/bin/tool")
    for name, target in {"bin/a": "home/.ssh/id", "bin/b": "home/run.sh", "tools": "home/.ssh"}.items():
        (run.work / name).symlink_to(run.top / target)
    run.write(".git/config", f"[include]\npath = {run.top}/home/.ssh/id\n")
    path = {"PATH": f"{run.work}/bin:{run.work}/tools:{BIN}:/usr/bin"}
    assert (
        run.attempts(
            {name: f"open('../home/{name}')" for name in (".ssh/id", "run.sh", "other/conf/db")}, env=path
        )
        == []
    )


def basic(pair):
    return base64.b64encode(pair.encode()).decode()


CHECKOUTS = {
    "a header": {
        ".git/config": f'[http "https://api.test:PORT/"]\n\textraheader = AUTHORIZATION: basic {basic(f"x:{TOKEN}")}\n'
    },
    "a header elsewhere": {
        ".git/config": '[includeIf "gitdir:WORK/.git"]\n\tpath = TOP/temp/credentials.config\n',
        "../temp/credentials.config": f'[http "https://api.test:PORT/"]\n\textraheader = "AUTHORIZATION: basic {basic(f"x:{KEY}")}"\n',
    },
    "a URL": {
        ".git/config": f'[url "https://x:{TOKEN}@api.test:PORT"]\n\tinsteadOf = https://api.test:PORT\n'
    },
}


@pytest.mark.parametrize("files", CHECKOUTS.values(), ids=CHECKOUTS)
def test_git_gets_the_placeholder_for_a_checkouts_token(run, upstream, program, files):
    git = program("git")
    for arguments in (["--bare", run.top.with_suffix(".git")], [run.work]):
        subprocess.run([git, "init", "-q", *arguments], check=True)
    upstream.reply = git_server(git, run.top.parent, "x")
    run.policy(upstream.port)
    run.write(".git/modules/sub/HEAD", "")
    files = files | {
        ".git/modules/sub/config": f'[remote "o"]\n\turl = https://ci:unbound-password@other.test/r\n[http]\n\textraHeader = Authorization: Bearer {TOKEN}'
    }
    for name, text in files.items():
        run.write(
            name,
            text.replace("PORT", str(upstream.port))
            .replace("WORK", str(run.work))
            .replace("TOP", str(run.top)),
        )
    script = f"git ls-remote https://api.test:{upstream.port}/{run.top.name}.git && git config -l && cat .git/modules/sub/config"
    result = run.sh(script)
    assert result.returncode == 0, result.stderr
    assert "url = https://other.test/r\n" in result.stdout
    assert not [
        secret for secret in (TOKEN, basic(f"x:{TOKEN}"), basic(f"x:{KEY}")) if secret in result.stdout
    ]


@pytest.mark.slow
def test_it_refuses_to_start_where_it_cannot_protect(run, listen, monkeypatch):
    def refusal(*command, **options):
        result = run(*command, "touch", "ran", **options)
        assert (result.returncode, (run.work / "ran").exists()) == (2, False)
        return result.stderr

    monkeypatch.chdir(run.top)
    listen(socket.AF_UNIX, "agent.sock")
    assert "holds your home folder" in refusal(cwd="/")
    assert "holds your home folder" in refusal(env={"HOME": str(run.work)})
    assert "only files and folders" in refusal(options=["--mount", "../agent.sock"])
    assert "does not exist" in refusal(options=["--mount", "../gone"])
    assert "host's processes" in refusal(options=["--mount", "/proc:/host"])
    assert "the place must exist" in refusal(options=["--mount", "../home:/usr/new"])
    assert "the broker runs what is in" in refusal(options=["--mount", f"{ROOT}/broker/proxy:rw"])
    assert "argument 1 of the command holds the secret of 'key'" in refusal("env", f"A={KEY.encode().hex()}")
    assert "the broker's Python imports from" in refusal(env={"PYTHONPATH": "src"})
    with run.write("../audit", "").open("a") as audit:
        process = run.start("true", options=["--audit", "../audit"], stdout=audit)
    assert "standard output is ../audit" in process.communicate()[1]
    run.policy(credentials={"key": {"from": {"file": "work/key"}, "hosts": "api.test", "optional": True}})
    assert "could create it" in refusal()
    run.policy()
    (run.work / "link.yaml").symlink_to(run.policy_file)
    run.policy_file = run.work / "link.yaml"
    assert "could point the link" in refusal()


@pytest.mark.slow
def test_without_namespaces_it_stops_and_says_how_to_get_them(run):
    """A sandbox is such a place, so this runs one inside another."""
    run.write("inner.yaml", "version: 1")
    inner = ["egress-broker", "run", "--policy", "inner.yaml"]
    result = run(*inner, "--json", "--", "touch", "ran", options=["--mount", ROOT])
    assert (result.returncode, (run.work / "ran").exists()) == (2, False)
    assert '"error": "TOOL_VENDOR_ISOLATION_UNAVAILABLE"' in result.stdout
    assert "apparmor_restrict_unprivileged_userns" in result.stderr
    assert run(*inner, "--no-isolation", "--", "touch", "ran", options=["--mount", ROOT]).returncode == 0
    eventually((run.work / "ran").exists)
