"""How time and memory grow when an upload is ten times as large. Each size gets a new broker."""

import gzip
import io
import re
import zipfile
from pathlib import Path

from benchmarks import bodies, clients, proxies, rig

SMALL = 2 * 2**20


def archive(size: int) -> bytes:
    text, buffer = bodies.json_document(size), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
        for start in range(0, size, 8192):
            file.writestr(f"{start}.json", text[start : start + 8192])
    return buffer.getvalue()


SHAPES = {
    "JSON": bodies.json_document,
    "base64": bodies.attachment,
    "A gzip file": lambda size: gzip.compress(bodies.json_document(size), 1),
    "A zip of 8 KiB files": archive,
    "Nested brackets": lambda size: b"[" * (size // 2) + b"]" * (size // 2),
    "Nested percent escapes": lambda size: b"%" + b"25" * (size // 2),
    "Starts of tokens": lambda size: b"ghp_ AKIA " * (size // 10),
}


def peak(proxy: proxies.Proxy) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{proxy.pid}/status").read_text())[0]) / 1024


def cost(directory: Path, port: int, body: bytes) -> tuple[float, float]:
    """CPU seconds for each upload, and the most MiB resident."""
    (directory / "body").write_bytes(body)
    with proxies.broker(directory, port) as proxy:
        load = clients.Workload("an upload", "body", requests=1, clients=1, upload=True)
        return min(clients.cpu_per_request(proxy, load, directory, port) for _ in range(2)), peak(proxy)


def main() -> None:
    print("| Upload | CPU at 2 MiB | At 20 MiB | Peak memory at 2 MiB | At 20 MiB |\n|---|---|---|---|---|")
    with rig.workspace() as (directory, port):
        for name, make in SHAPES.items():
            (cpu, memory), (more_cpu, more) = (cost(directory, port, make(SMALL * n)) for n in (1, 10))
            time = f"{cpu * 1000:.0f} ms | {more_cpu / cpu:.1f} times"
            print(f"| {name} | {time} | {memory:.0f} MiB | {more / memory:.2f} times |")


if __name__ == "__main__":
    main()
