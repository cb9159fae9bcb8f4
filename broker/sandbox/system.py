"""What every sandbox sees of the host: its system, and the tools on PATH. All of it is read-only."""

import contextlib
import grp
import os
import pwd
import socket
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from broker.proxy.ca_files import PUBLIC_FILE
from broker.sandbox.launcher.network import BROKER_ADDRESS
from broker.sandbox.view import HOME, Step, View, follow, upwards

CA_FOLDER = Path("/run/egress-broker")
_SYSTEM = "/usr /etc /bin /sbin /lib /lib32 /lib64 /libx32 /nix/store /gnu/store /run/current-system/sw"
_SCRATCH = (Path("/tmp"), Path("/var/tmp"), Path("/run"), HOME)
_TRUST_STORES = "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem"
# What a program needs from beside its folder. The rest may be anything: ~/.cargo holds a registry's token.
_TOOL_FOLDERS = ("bin", "sbin", "shims", "condabin")
_BESIDE = """bin sbin lib lib32 lib64 libexec include share conf boot jmods release pyvenv.cfg conda-meta ssl
    versions version plugins shims pyenv.d rbenv.d installs Cellar opt x86_64-conda-linux-gnu"""
_BESIDE_GO = "src pkg api go.env VERSION"
_BESIDE_IN_HOME = "lib"


def user_name() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return "sandbox"


def account_home() -> list[Path]:
    with contextlib.suppress(KeyError):
        return [Path(pwd.getpwuid(os.geteuid()).pw_dir).resolve()]
    return []


def homes() -> list[Path]:
    return [*([Path(os.environ["HOME"]).resolve()] if os.environ.get("HOME") else []), *account_home()]


def add_system(view: View, ca_files: Mapping[str, bytes]) -> None:
    for place in _SCRATCH:
        view.put(place, Step("folder", writable=True))
    view.put(Path("/var/run"), Step("link", "/run"))
    for name in _SYSTEM.split():
        view.show(Path(name))
    own = {Path("/etc", name): text.encode() for name, text in _own_settings().items()}
    for place, content in (own | {CA_FOLDER / name: content for name, content in ca_files.items()}).items():
        view.put(place, Step("file", content))
    private = list(_private("/etc"))
    view.freeze(Path("/etc"), [path.name for path in private if path.parent == Path("/etc")])
    for path in private:
        view.cover(path)
    for store in _TRUST_STORES.split():  # for clients that read no variable
        if os.path.isfile(store):
            view.cover(Path(store).resolve(), ca_files[PUBLIC_FILE])


def _own_settings() -> dict[str, str]:
    user, group, group_name = os.geteuid(), os.getegid(), "sandbox"
    with contextlib.suppress(KeyError):
        group_name = grp.getgrgid(group).gr_name
    return {
        "resolv.conf": f"nameserver {BROKER_ADDRESS}\n",
        "hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {socket.gethostname()}\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "passwd": f"{user_name()}:x:{user}:{group}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"{group_name}:x:{group}:\nnogroup:x:65534:\n",
    }


def _private(folder: str) -> Iterator[Path]:
    """What not every user may read, such as password hashes and host keys. Root could, even inside."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            if not entry.is_symlink():
                if not entry.stat().st_mode & stat.S_IROTH:
                    yield Path(entry)
                elif entry.is_dir():
                    yield from _private(entry.path)


def _stays_in_usr(link: os.DirEntry[str]) -> bool:
    """A link to a neighbour counts as staying, since that neighbour is looked at too."""
    return "/" not in os.readlink(link) or os.path.realpath(link).startswith("/usr/")


class Tools:
    """Call once the writable mounts are in the view: a tool among them stays writable."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._homes = homes()
        self._too_broad = {above for each in (*self._homes, *_SCRATCH) for above in upwards(each)}
        self._seen: set[Path] = set()
        self.special: list[Path] = []  # sockets and pipes beside the programs
        self.settings: list[Path] = []  # files there that may hold a secret

    def add(self, folders: Iterable[Path], libraries: Iterable[Path], command: str) -> None:
        for folder in folders:
            self._add_folder(folder)
        for folder in libraries:
            self._show(folder)
        if "/" in command:
            self.add_program(Path(command))

    def _show(self, path: Path) -> bool:
        """Not through a link that an earlier command may have pointed at anything."""
        real, links = follow(path)
        if real in self._too_broad or not os.path.exists(real) or any(map(self._view.can_write, links)):
            return False
        self._view.show(path)
        return True

    def _add_folder(self, folder: Path) -> None:
        if not (os.path.isdir(folder) and self._show(folder)) or (real := folder.resolve()) in self._seen:
            return
        self._seen.add(real)
        if real.name in _TOOL_FOLDERS and not self._view.shows(real.parent):
            self._add_beside(real.parent)
        in_usr = real.is_relative_to("/usr")
        with contextlib.suppress(OSError):
            for entry in os.scandir(real):
                if entry.is_symlink():
                    if not (in_usr and _stays_in_usr(entry)):
                        self.add_program(Path(entry))
                elif not (entry.is_file() or entry.is_dir()):
                    self.special.append(Path(entry))

    def _add_beside(self, prefix: Path) -> None:
        if prefix in self._too_broad or (prefix.name == ".local" and prefix.parent in self._homes):
            names = _BESIDE_IN_HOME
        else:
            names = f"{_BESIDE} {_BESIDE_GO}" if os.path.isdir(prefix / "pkg/tool") else _BESIDE
        for name in names.split():
            if os.path.lexists(prefix / name):
                self._show(prefix / name)
        self.settings += filter(os.path.isfile, [prefix / "conf/settings.xml"])

    def add_program(self, path: Path) -> None:
        """Follows a link into another installation, as from a virtual environment to its Python."""
        real, links = follow(path)
        if not (os.path.isfile(real) and os.access(real, os.X_OK)):
            return
        if self._show(path):
            for hop in (*links, real):
                if hop.parent.name in _TOOL_FOLDERS:
                    self._add_folder(hop.parent)
        elif real.name.startswith(("python", "pypy")) and any(real.parents[1].glob("lib/*/os.py")):
            # The link is the command's to change, and so it may lead only to a Python.
            self._add_folder(real.parent)
            self._view.keep_links(links)
