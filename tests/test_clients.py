"""Real clients, set up by `egress-broker env` alone."""

import subprocess
import sys

import pytest

from tests.support.brokers import HOSTS, policy_for
from tests.support.tokens import KEY

URLLIB = """
import os, sys, urllib.request as r
try:
    print(r.urlopen(r.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["KEY"]})).read())
except r.HTTPError as error:
    print(error.read())
"""
LIBRARY = """
import os, sys, {0}
print({0}.get(sys.argv[1], headers={{"Authorization": "Bearer " + os.environ["KEY"]}}).text)
"""
# Before version 22.21, fetch reads no proxy variable by itself, so it gets a dispatcher that does.
NODE = """
const options = {headers: {authorization: `Bearer ${process.env.KEY}`}};
if (!process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  new Request("data:,");
  const Agent = globalThis[Symbol.for("undici.globalDispatcher.1")].constructor;
  const {hostname, port} = new URL(process.env.HTTPS_PROXY);
  options.dispatcher = new Agent({connect: (to, done) =>
    require("http").request({hostname, port, method: "CONNECT", path: to.host}).on("connect", (_, socket) => {
      const tls = require("tls").connect({socket, servername: to.hostname}, () => done(null, tls));
    }).end()});
}
fetch(process.argv[1], options).then(response => response.text()).then(text => { console.log(text); process.exit(); });
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
public class Get {
  public static void main(String[] arguments) throws Exception {
    var request = HttpRequest.newBuilder(URI.create(arguments[0])).header("Authorization", "Bearer " + System.getenv("KEY"));
    System.out.println(HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
  }
}
"""
CURL = ["-sS", "-H", "Authorization: Bearer scrydon_secret_key"]
CLIENTS = {
    "curl": ["curl", *CURL],
    "curl, HTTP/1.1": ["curl", "--http1.1", *CURL],
    "urllib": [sys.executable, "-c", URLLIB],
    "requests": [sys.executable, "-c", LIBRARY.format("requests")],
    "httpx": [sys.executable, "-c", LIBRARY.format("httpx")],
    "node": ["node", "-e", NODE],
    "java": ["java", "Get.java"],
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow
def test_clients_use_a_credential_and_can_read_a_denial(start, upstream, program, tmp_path, host, subtests):
    broker = start(policy_for(upstream.port), host=host)
    environment = broker.client_environment()
    (tmp_path / "Get.java").write_text(JAVA)
    for name, (executable, *arguments) in CLIENTS.items():
        if (name, host) == ("java", "mitmdump"):
            continue  # only `serve` writes a Java trust store
        with subtests.test(name):
            upstream.reset()
            allowed, denied = (
                subprocess.check_output(
                    [program(executable), *arguments, f"https://{site}:{upstream.port}/"],
                    env=environment,
                    cwd=tmp_path,
                )
                for site in ("api.test", "denied.test")
            )
            assert (b"ok" in allowed, b'"error":"TOOL_VENDOR_EGRESS_DENIED"' in denied) == (True, True)
            assert [seen.headers["authorization"] for seen in upstream.seen] == [f"Bearer {KEY}"]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curl_reads_the_denial_of_a_large_upload(start, upstream, program, tmp_path, version):
    (tmp_path / "large").write_bytes(bytes(30_000_000))
    environment = start(policy_for(upstream.port, limits={"request_bytes": "1MB"})).client_environment()
    command = [
        program("curl"),
        "-sS",
        version,
        "-H",
        "Expect:",
        "-T",
        "large",
        f"https://api.test:{upstream.port}/",
    ]
    assert b"TOOL_VENDOR_REQUEST_TOO_LARGE" in subprocess.check_output(command, env=environment, cwd=tmp_path)
