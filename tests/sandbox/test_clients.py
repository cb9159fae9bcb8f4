"""Real tools work through `run` with no set-up, whether or not they know of proxies."""

import json
import subprocess
import sys

import pytest

from tests.support import tools
from tests.support.tokens import KEY

NODE = """
require("https").get(process.argv[1], {agent: false, headers: {authorization: `Bearer ${process.env.KEY}`}}, r => r.pipe(process.stdout));
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
public class Get {
  public static void main(String[] urls) throws Exception {
    var client = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
    var request = HttpRequest.newBuilder(URI.create(urls[0])).header("Authorization", "Bearer " + System.getenv("KEY"));
    System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
  }
}
"""
DIRECT = ["curl", "-sS", "--noproxy", "*"]
CLIENTS = {
    "node": ["env", "-u", "NODE_USE_ENV_PROXY", "node", "-e", NODE],
    "java": ["java", "Get.java"],
    "curl with no variables at all": ["env", "-i", *DIRECT, "--oauth2-bearer", "scrydon_secret_key"],
    "curl by proxy, with the secret in an argument": ["curl", "-sS", "--oauth2-bearer", KEY],
}


@pytest.mark.parametrize("command", CLIENTS.values(), ids=CLIENTS)
@pytest.mark.slow
def test_a_client_uses_a_credential_and_reads_a_denial(run, upstream, program, command):
    program(next(word for word in command if word in ("node", "java", "curl")))
    run.policy(upstream.port)
    run.write("Get.java", JAVA)
    result = run(
        "sh",
        "-c",
        f'for host in api denied; do "$@" https://$host.test:{upstream.port}/x; done',
        "-",
        *command,
    )
    assert result.stdout.startswith("ok"), result.stderr
    assert '"error":"TOOL_VENDOR_EGRESS_DENIED"' in result.stdout
    assert [seen.headers["authorization"] for seen in upstream.seen] == [f"Bearer {KEY}"]
    assert f"egress-broker: TOOL_VENDOR_EGRESS_DENIED GET denied.test:{upstream.port}/x\n" in result.stderr


def test_the_destination_comes_from_sni_or_host_and_the_port(run, upstream, serve_upstream):
    plain = serve_upstream(tls=False)
    run.policy(upstream.port, plain.port)
    secure, clear, curl = (
        f"api.test:{upstream.port}",
        f"api.test:{plain.port}",
        "curl -sS -o /dev/null --noproxy '*'",
    )
    requests = {
        f"http://{clear}/": None,
        f"--http2-prior-knowledge http://{clear}/": None,
        f"-H 'Host: api.test' http://{clear}/": None,
        f"-k -H 'Host: {secure}' https://198.18.0.1:{upstream.port}/": None,
        f"-H 'Host: {secure}' https://denied.test:{upstream.port}/": "DESTINATION_DENIED",
        f"-H 'Host: denied.test' https://{secure}/": "DESTINATION_DENIED",
        f"-H 'Host: {clear}' http://api.test/": "DESTINATION_DENIED",
        f"-0 -H Host: http://{clear}/": "DESTINATION_DENIED",
        "https://api.test/": "EGRESS_DENIED",
        f"--cacert ../upstream-ca.pem --capath /none https://{secure}/": "EGRESS_PROTOCOL_INVALID",
    }
    run.sh(
        "; ".join(f"{curl} {request}" for request in requests) + "; sleep 0.2",
        options=["--audit", "../audit", "--mount", "../upstream-ca.pem"],
    )
    records = [json.loads(line) for line in (run.top / "audit").read_text().splitlines()]
    assert [record.get("code") for record in records] == [
        code and f"TOOL_VENDOR_{code}" for code in requests.values()
    ]
    assert records[-1]["host"] == secure
    assert (len(plain.seen), len(upstream.seen)) == (3, 1)


@pytest.mark.slow
def test_git_clones_and_pushes(run, upstream, program, tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    subprocess.run([program("git"), "init", "-q", "--bare", served / "repo.git"], check=True)
    upstream.reply = tools.git_server(program("git"), served)
    run.policy(upstream.port)
    script = f"""git clone https://me:$KEY@api.test:{upstream.port}/repo.git && cd repo &&
        git -c user.name=n -c user.email=n@test commit --allow-empty -m pushed && git push origin HEAD:b"""
    result = run.sh(script)
    assert result.returncode == 0, result.stderr
    assert (
        subprocess.check_output(["git", "-C", served / "repo.git", "log", "--format=%s", "b"]) == b"pushed\n"
    )


@pytest.fixture
def index(run, upstream):
    run.policy(
        allow=[{"host": f"api.test:{upstream.port}", "methods": ["GET"], "responses": {"action": "report"}}]
    )
    return f"https://api.test:{upstream.port}/"


@pytest.mark.slow
def test_pip_installs_from_the_configured_index(run, upstream, index):
    upstream.reply = tools.python_index()
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "-t", "site", "demo"]
    result = run(*command, env={"PIP_INDEX_URL": index}, options=["--pass-env", "PIP_CONFIG_FILE=/dev/null"])
    assert result.returncode == 0, result.stderr
    assert (run.work / "site/demo.py").read_text() == "answer = 42"


@pytest.mark.slow
def test_npm_installs(run, upstream, index, program):
    program("npm")
    upstream.reply = tools.npm_registry(index)
    run.write("package.json", "{}")
    result = run("npm", "install", "--no-audit", "--no-update-notifier", "--registry", index, "@scope/name")
    assert result.returncode == 0, result.stderr
    assert (run.work / "node_modules/@scope/name/package.json").exists()
