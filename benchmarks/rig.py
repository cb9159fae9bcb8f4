"""nginx as the upstream, and what else the benchmarks share."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from broker.proxy.authority import key_pem
from broker.proxy.certificates import new_ca, new_key, new_leaf
from broker.sandbox.launcher import linux, network

BIN = Path(sys.executable).parent
SECRET = secrets.token_urlsafe(30)
KEY_ID = "AKIDBENCHMARK"
PROXY_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[-1], min(os.sched_getaffinity(0))

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr warn;
events {{ worker_connections 16384; }}
http {{
  access_log off; keepalive_requests 1000000; default_type application/json; client_max_body_size 0;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
  uwsgi_temp_path temp; scgi_temp_path temp;
  # A response counts only if the request had the real secret, or was signed with the real key's id.
  map $http_authorization $refused {{
    default 1; "~^Bearer {secret}$" 0; "~^AWS4-HMAC-SHA256 Credential={key_id}/" 0; "~^Basic " $not_token;
  }}
  map $uri $not_token {{ default 1; /token 0; }}
  server {{
    listen 127.0.0.1:{port} ssl http2 backlog=4096;
    ssl_certificate tls.pem; ssl_certificate_key tls.pem;
    ssl_protocols TLSv1.2 TLSv1.3; root .;
    if ($refused) {{ return 401; }}
    location = /token {{ return 200 '{{"access_token": "{secret}", "token_type": "Bearer"}}'; }}
    location ~ \\.gz$ {{ add_header Content-Encoding gzip; }}
    # By way of a second server, so that it reads the whole body before it answers.
    location = /upload {{
      client_body_buffer_size 64m; proxy_pass http://127.0.0.1:81;
      proxy_pass_request_body off; proxy_set_header Content-Length "";
    }}
  }}
  server {{ listen 127.0.0.1:81; return 200 "{{}}"; }}
}}
"""


def program(name: str) -> str:
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") or sys.exit(f"install {name} first")


def pinned(core: int, *command: object) -> list[str]:
    return [program("taskset"), "-c", str(core), *map(str, command)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command: list[str], directory: Path, port: int, **variables: str) -> Iterator[int]:
    environment = os.environ | {"KEY": SECRET, "EGRESS_BROKER_TOKEN": ""} | variables
    with (
        (directory / "log").open("ab") as log,
        subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            for _ in range(30_000):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.001)
            else:
                sys.exit(f"{command[3]} did not start:\n{(directory / 'log').read_text()}")
            yield process.pid
        finally:
            process.kill()


def _enter_own_network() -> None:
    """There is no route out of it, and port 443 is free. hey cannot name another in `Host` and not in SNI."""
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWNET | (os.CLONE_NEWUSER if user else 0))
    if user:
        linux.map_user(user, group)
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        network.bring_up(handle, b"lo")


@contextlib.contextmanager
def upstream(directory: Path) -> Iterator[int]:
    _enter_own_network()
    port, ca_key, key = 443, new_key(), new_key()
    ca = new_ca(ca_key)
    leaf = new_leaf("localhost", key, ca, ca_key)
    (directory / "upstream-ca.pem").write_bytes(ca.public_bytes(Encoding.PEM))
    (directory / "tls.pem").write_bytes(leaf.public_bytes(Encoding.PEM) + key_pem(key))
    (directory / "nginx.conf").write_text(NGINX.format(port=port, secret=SECRET, key_id=KEY_ID))
    command = pinned(OTHER_CORE, program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr")
    with listening(command, directory, port):
        yield port


@contextlib.contextmanager
def workspace() -> Iterator[tuple[Path, int]]:
    """A new folder, and the port on which nginx serves it."""
    with tempfile.TemporaryDirectory() as name, upstream(Path(name)) as port:
        yield Path(name), port
