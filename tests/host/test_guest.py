"""A real guest under QEMU, through the broker. Opt-in: docs/sidecar.md says what it needs.

The guest sees this machine's files read-only, so it has the same curl, socat and broker. Everything runs in a
network namespace that the test makes, which has no route out.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.brokers import ROOT
from tests.support.hosts import grant_policy
from tests.support.processes import BIN
from tests.support.tokens import KEY

KERNEL = Path(os.environ.get("EGRESS_TEST_KERNEL", "/nonexistent"))
MODULES = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "vsock_loopback"]
INIT = """#!/busybox sh
/busybox mkdir /bin /host /proc; /busybox --install -s /bin; export PATH=/bin
mount -t proc proc /proc; depmod
for module in {modules}; do modprobe $module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc; mount -t devtmpfs dev /host/dev; mount -t tmpfs run /host/run
ln -s /proc/self/fd /host/dev/fd
ip link set lo up; ip link set eth0 up; ip link set eth1 up
ip addr add 192.0.2.2/30 dev eth0; ip addr add 10.0.2.15/24 dev eth1
chroot /host /bin/sh {script}
poweroff -f
"""
# No QEMU device maps vsock to a Unix socket, or to this kernel's vsock without its vhost module. So a second host runs
# in the guest, and the documented relay reaches it over the guest's loopback vsock, which is CID 1.
NATIVE_VSOCK = """
cd /run; export TMPDIR=/run
{bin}/egress-broker host --control unix:/run/control --spares 0 --audit /run/audit 2>/run/log &
until grep -q "control API" /run/log || ! kill -0 $!; do sleep 1; done; cat /run/log
for listen in 1:3128 7:3129; do
  curl -s --unix-socket control http://control/v1/sandboxes -o /dev/null -d '{{"listen": "vsock:'$listen'"}}'
done
{relay} &
{other_relay} &
sleep 3
echo "vsock: $(curl -s -x 127.0.0.1:3128 http://api.test/ | cut -d, -f3)"
echo "another guest's vsock: $(curl -s -x 127.0.0.1:3129 http://api.test/ || echo refused)"
echo "records: $(wc -l < /run/audit)"
"""


@pytest.fixture
def network():
    if not KERNEL.is_dir():
        pytest.skip("set EGRESS_TEST_KERNEL to boot a guest")
    with open("/proc/thread-self/ns/net") as outside:
        os.unshare(os.CLONE_NEWNET)
        try:
            commands = (
                "link set lo up\ntuntap add tap0 mode tap\naddr add 192.0.2.1/30 dev tap0\nlink set tap0 up\n"
            )
            subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
            yield
        finally:
            os.setns(outside, os.CLONE_NEWNET)


def initramfs(directory, script):
    (modules,) = KERNEL.glob("**/modules/*/kernel")
    root = directory / "root"
    for part in ("drivers/virtio", "fs/9p", "fs/netfs", "fs/fscache", "net/9p", "net/vmw_vsock", "net/core"):
        if (modules / part).exists():
            shutil.copytree(modules / part, root / "lib/modules" / modules.parent.name / part)
    for file in (*modules.glob("drivers/net/virtio_net*"), *modules.glob("drivers/net/net_failover*")):
        shutil.copy(file, root / "lib/modules" / modules.parent.name)
    shutil.copy(shutil.which("busybox"), root)
    (root / "init").write_text(INIT.format(modules=" ".join(MODULES), script=script))
    (root / "init").chmod(0o755)
    subprocess.run(
        "busybox find . | busybox cpio -o -H newc > ../initramfs", shell=True, cwd=root, check=True
    )
    return directory / "initramfs"


@pytest.mark.timeout(300)
def test_a_guest(network, start_host, serve_upstream, tmp_path):
    upstream, host = serve_upstream(), start_host()
    unix = host.directory / "v.sock_3128"
    sandboxes = {
        "tap": host.create("192.0.2.1:0", caPath=str(tmp_path / "tap.pem")),
        "unix": host.create(
            f"unix:{unix}", caPath=str(tmp_path / "unix.pem"), proxyUrl="http://10.0.2.100:3128"
        ),
    }
    lines = ["export PATH=/usr/bin:/bin"]
    for name, sandbox in sandboxes.items():
        (tmp_path / f"{name}.pem").write_text(sandbox.caPem)
        variables = host.install(sandbox, host.issue(grant_policy(upstream.port))).env
        curl = shlex.join(
            ["env", *map("=".join, variables.items()), "curl", "-sS", "--oauth2-bearer", variables["KEY"]]
        )
        lines += [
            f'echo "{name} {site}: $({curl} https://{site}.test:{upstream.port}/ | cut -d, -f3)"'
            for site in ("api", "denied")
        ]
    lines.append(f'echo "no token: $(curl -s -x {sandboxes["tap"].listen} http://api.test/ | cut -d, -f3)"')
    relay = re.search(r"ExecStart=(.*)", (ROOT / "deploy/guest/egress-relay.service").read_text())[1].replace(
        ":2:", ":1:"
    )
    lines.append(NATIVE_VSOCK.format(bin=BIN, relay=relay, other_relay=relay.replace("3128", "3129")))
    (tmp_path / "guest.sh").write_text("\n".join(lines))

    command = [
        "qemu-system-x86_64",
        "-accel",
        "tcg",
        "-cpu",
        "max",
        "-m",
        "1024",
        "-nographic",
        "-nodefaults",
        "-no-reboot",
    ]
    command += [
        "-serial",
        "stdio",
        "-kernel",
        next(KERNEL.glob("boot/vmlinuz-*")),
        "-append",
        "console=ttyS0 quiet panic=-1",
    ]
    command += ["-initrd", initramfs(tmp_path, tmp_path / "guest.sh")]
    command += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    command += ["-nic", "tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci"]
    command += [
        "-nic",
        f"user,restrict=on,model=virtio-net-pci,guestfwd=tcp:10.0.2.100:3128-cmd:socat STDIO UNIX-CONNECT:{unix}",
    ]
    with (tmp_path / "console").open("w") as file:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, timeout=280)
    console = (tmp_path / "console").read_text()

    denied = '"error":"TOOL_VENDOR_{}"'.format
    expected = {f"{name} api": "ok" for name in sandboxes} | {
        f"{name} denied": denied("EGRESS_DENIED") for name in sandboxes
    }
    expected |= {
        "no token": denied("UNAUTHORIZED"),
        "vsock": denied("BROKER_NOT_READY"),
        "another guest's vsock": "refused",
        "records": "1",
    }
    assert [line for line in map(": ".join, expected.items()) if f"{line}\n" not in console] == [], console
    assert [seen.headers["authorization"] for seen in upstream.seen] == [f"Bearer {KEY}"] * 2
    assert [host.destroy(sandbox).requests for sandbox in sandboxes.values()] == [3, 2]
