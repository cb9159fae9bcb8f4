"""Runs a command in a network namespace that has only a loopback device, so the manual's commands need no edits.

Their fixed ports are free there, and nothing can reach a real host. The vendors' names lead to a stand-in on
that device, which notes each request in FOLDER/seen.jsonl. Usage: `island.py FOLDER COMMAND...`
"""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from broker.proxy.authority import Authority
from broker.sandbox.launcher import linux, network

ADDRESS = "93.184.216.34"  # the broker refuses a private one
NAMES = ["api.github.com", "example.com"]
ANSWER = b'{"title": "A title", "state": "open"}\n'


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        seen = [self.command, self.headers["host"] + self.path, self.headers["authorization"]]
        with self.server.notes.open("a") as notes:
            print(json.dumps(seen), file=notes)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(ANSWER)))
        self.end_headers()
        self.wfile.write(ANSWER)


def main(folder, command):
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET | os.CLONE_NEWNS)
    linux.map_user(user, group)
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        network.bring_up(handle, b"lo")
        network.bring_up(handle, b"lo:1", ADDRESS)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(NAMES)}\n")
    linux.mount(str(folder / "hosts"), "/etc/hosts", None, linux.BIND)

    authority = Authority.fresh()
    (folder / "roots.pem").write_bytes(authority.pem)
    for name in NAMES:
        authority.context(name).set_alpn_protocols(["http/1.1"])
    server = ThreadingHTTPServer((ADDRESS, 443), StandIn)
    server.socket = authority.context(NAMES[0]).wrap_socket(server.socket, server_side=True)
    server.notes = folder / "seen.jsonl"
    server.notes.write_text("")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.call(command, env=os.environ | {"SSL_CERT_FILE": str(folder / "roots.pem")})


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
