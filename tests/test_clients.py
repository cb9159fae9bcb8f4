"""Real clients, set up by `egress-broker env` alone."""

import json
import subprocess
import sys

import pytest

from tests.support.brokers import BIN, clean_environment, policy_for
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
# Before version 22.21, Node reads no proxy variable by itself. This is what its proxy agents do.
NODE = """
const url = new URL(process.argv[1]), proxy = new URL(process.env.HTTPS_PROXY);
require("http").request({host: proxy.hostname, port: proxy.port, method: "CONNECT", path: url.host, agent: new (require("http").Agent)()})
  .on("connect", (_, socket) => require("https").get(url, {
    createConnection: () => require("tls").connect({socket, servername: url.hostname}),
    headers: {authorization: `Bearer ${process.env.KEY}`},
  }, response => response.pipe(process.stdout))).end();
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


def environment_for(broker):
    options = [
        "--policy",
        broker.policy_file,
        "--proxy-url",
        broker.url,
        "--ca-path",
        broker.ca,
        "--format",
        "json",
    ]
    return clean_environment(**json.loads(subprocess.check_output([BIN / "egress-broker", "env", *options])))


@pytest.mark.parametrize("host", ["serve", "mitmdump"])
def test_clients_use_a_credential_and_can_read_a_denial(start, upstream, program, tmp_path, host, subtests):
    broker = start(policy_for(upstream.port), host=host)
    environment = environment_for(broker)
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
    environment = environment_for(start(policy_for(upstream.port, limits={"request_bytes": "1MB"})))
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
