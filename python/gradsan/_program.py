"""Finds and runs the gradsan program, which holds the rules, the gradient check and the renderers."""

import functools
import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

StrPath = str | os.PathLike[str]


class GradsanError(RuntimeError):
    """gradsan could not do what was asked, such as for an unknown rule or a missing Graphviz."""


@functools.cache
def find_program() -> Path:
    package = Path(__file__).absolute().parent
    candidates = [package / "_bin" / "gradsan"]
    if package.parent.match("share/gradsan/python"):  # after `cmake --install`
        candidates.append(package.parents[3] / "bin" / "gradsan")
    checkout = package.resolve().parent.parent
    if (checkout / "CMakeLists.txt").is_file():
        candidates.append(Path(os.environ.get("GRADSAN_BUILD_DIR", checkout / "build"), "bin", "gradsan"))
    for candidate in [*candidates, shutil.which("gradsan")]:
        if candidate and os.access(candidate, os.X_OK):
            return Path(candidate).absolute()
    raise GradsanError(
        "the gradsan program is neither in this package nor on the PATH; "
        "install gradsan again, or in a checkout run ./dev build"
    )


def run(*arguments: StrPath, cwd: StrPath | None = None, accepted: Collection[int] = (0,)) -> str:
    """Returns the program's standard output."""
    done = subprocess.run(
        [find_program(), *arguments], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode not in accepted:
        message = done.stderr.decode(errors="replace").strip().removeprefix("gradsan: ")
        raise GradsanError(message.removeprefix("error: ") or f"gradsan ended with status {done.returncode}")
    return done.stdout.decode(errors="replace")


@functools.cache
def replayed_ops() -> frozenset[str]:
    return frozenset(line.split()[0] for line in run("ops").splitlines() if line.strip())


@functools.cache
def require_rule(rule: str) -> None:
    """Raises GradsanError, with the nearest name, for an unknown rule."""
    run("explain", "--", rule)


def version() -> str:
    return run("--version").split()[-1]
