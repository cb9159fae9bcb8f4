"""The plan of a sandbox's files: which of the host's appear where, and what covers them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from broker.codes import Code, Denial

HOME = Path("/home/sandbox")
_MAX_LINKS = 40


class CannotIsolate(Denial):
    def __init__(self, reason: str) -> None:
        super().__init__(Code.ISOLATION_UNAVAILABLE, reason, lasting=True)


class Step(NamedTuple):
    kind: str  # bind, folder, link or file
    value: str | bytes = ""  # the host's path, the link's text or the file's content
    writable: bool = False


def follow(path: Path) -> tuple[Path, list[Path]]:
    """Its real path, and every link on the way there."""
    real, links = "/", list[Path]()  # as text, which is several times quicker
    rest = list(reversed(path.absolute().parts[1:]))
    while rest:
        part = rest.pop()
        real = os.path.dirname(real) if part == ".." else os.path.join(real, part)
        if len(links) < _MAX_LINKS and os.path.islink(real):
            links.append(Path(real))
            text = links[-1].readlink()
            real = "/" if text.is_absolute() else os.path.dirname(real)
            rest += reversed(text.parts[text.is_absolute() :])
    return Path(real), links


@lru_cache(maxsize=1024)
def upwards(path: Path) -> tuple[Path, ...]:
    """It, and each folder above it. The same paths are asked for often, and pathlib is slow to make these."""
    return (path, *path.parents)


class View:
    """Places are paths in the sandbox. A step covers whatever a step above it would show there."""

    def __init__(self) -> None:
        self._steps: dict[Path, Step] = {}
        self._bound_at: dict[Path, set[Path]] = defaultdict(set)

    def put(self, place: Path, step: Step) -> None:
        self._steps[place] = step

    def bind(self, real: Path, place: Path, *, writable: bool) -> None:
        self._steps[place] = Step("bind", str(real), writable)
        self._bound_at[real].add(place)

    def _step_over(self, place: Path) -> Path | None:
        return next((above for above in upwards(place) if above in self._steps), None)

    def places(self, real: Path) -> Iterator[tuple[Path, Path, bool]]:
        """Each place of a host's file, with that of the mount which shows it, and if it is writable."""
        for above in upwards(real):
            for mount in sorted(self._bound_at.get(above, ())):
                place, step = mount.joinpath(*real.parts[len(above.parts) :]), self._steps[mount]
                if self._step_over(place) == mount and step[:2] == ("bind", str(above)):
                    yield place, mount, step.writable

    def shows(self, real: Path) -> bool:
        """At its own path."""
        return any(place == real for place, _, _ in self.places(real))

    def covers(self, place: Path) -> bool:
        """Whether something of the sandbox's own stands exactly there."""
        return place in self._steps

    def can_write(self, real: Path) -> bool:
        return any(writable for _, _, writable in self.places(real))

    def writable_roots(self) -> list[Path]:
        return [
            Path(str(step.value)) for step in self._steps.values() if step.kind == "bind" and step.writable
        ]

    def keep_links(self, links: list[Path]) -> None:
        for link in links:
            if not self.shows(link):
                self._steps.setdefault(link, Step("link", str(link.readlink())))

    def show(self, path: Path) -> None:
        """Read-only, unless it is shown already, and by the same name."""
        real, links = follow(path)
        if os.path.exists(real):
            if not self.shows(real):
                self.bind(real, real, writable=False)
            self.keep_links(links)

    def cover(self, real: Path, content: bytes = b"") -> None:
        """Wherever it shows, a folder becomes empty and anything else becomes a file with `content`."""
        for place, _, _ in list(self.places(real)):
            self._steps[place] = Step("folder") if os.path.isdir(real) else Step("file", content)

    def freeze(self, folder: Path, without: Collection[str]) -> None:
        """Shows a read-only folder entry by entry, so that nothing the host puts there later appears."""
        for place, _, writable in list(self.places(folder)):
            if not writable:
                self._steps[place] = Step("folder")
                for entry in os.scandir(folder):
                    if entry.name in without or (inside := place / entry.name) in self._steps:
                        continue
                    if entry.is_symlink():
                        self._steps[inside] = Step("link", os.readlink(entry))
                    else:
                        self.bind(Path(entry), inside, writable=False)

    def lock(self, real: Path) -> None:
        """Makes it read-only. A mount point cannot be renamed, so each folder above it becomes one too."""
        for place, mount, writable in list(self.places(real)):
            if writable:
                for above, real_above in zip(place.parents, real.parents, strict=False):
                    if above == mount or place == mount:
                        break
                    self.bind(real_above, above, writable=True)
                self.bind(real, place, writable=False)

    def steps(self) -> list[tuple[str, str, str | bytes, bool]]:
        ordered = sorted(self._steps.items(), key=lambda item: len(item[0].parts))
        return [(str(place), *step) for place, step in ordered]
