"""A trace on disk, with the options under which it is analysed."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gradsan import _program
from gradsan._program import StrPath


class Trace:
    """Without a `path`, it lies in a temporary folder that lives as long as this object."""

    def __init__(self, path: StrPath | None, options: Sequence[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gradsan-"))
        self.discard = weakref.finalize(self, _remove, self.folder, os.getpid())
        self.path = self.folder / "watch.gradtrace" if path is None else Path(path).absolute()
        self._options = options
        self._directory = Path.cwd()  # settings are found from here, and paths are shown relative to it

    def has(self, kind: str) -> bool:
        return any(self._events(kind))

    def add_gap(self, what: str, reason: str) -> None:
        """Marks something as unchecked, at the line of the last backward pass of a finished trace."""
        sites = [json.loads(event)["site"] for event in self._events("backward")]
        gap = {"e": "gap", "what": what, "reason": reason, "site": sites[-1] if sites else 0}
        ending = b"".join(self._events("end"))
        os.truncate(self.path, self.path.stat().st_size - len(ending))
        with self.path.open("ab") as file:
            file.write(json.dumps(gap, separators=(",", ":")).encode() + b"\n" + ending)

    def _events(self, kind: str) -> Iterator[bytes]:
        start = b'{"e":"%s"' % kind.encode()
        with self.path.open("rb") as events:
            yield from (event for event in events if event.startswith(start))

    def run(self, command: str, *arguments: StrPath, accepted: Collection[int] = (0,)) -> str:
        directory = self._directory if self._directory.is_dir() else self.folder
        return _program.run(
            command, "--quiet", *self._options, *arguments, self.path, cwd=directory, accepted=accepted
        )


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork that exits
        shutil.rmtree(folder, ignore_errors=True)
