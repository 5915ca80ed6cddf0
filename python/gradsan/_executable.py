"""Finds the gradsan program that belongs to this package, and is the `gradsan` command of a wheel."""

import os
import signal
import sys
from pathlib import Path


def find_executable() -> Path:
    package = Path(__file__).resolve().parent
    if package.parts[-4:-1] == ("share", "gradsan", "python"):
        prefix = package.parents[3]  # of `cmake --install`
    else:
        prefix = Path(os.environ.get("GRADSAN_BUILD_DIR", package.parent.parent / "build"))
    for candidate in (package / "_bin" / "gradsan", prefix / "bin" / "gradsan"):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"the gradsan program is missing from {package}; in a checkout, run ./dev build")


def main() -> None:
    # Python ignores these, and the user's program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(find_executable(), ["gradsan", *sys.argv[1:]])
    except OSError as error:
        print(f"gradsan: {error}", file=sys.stderr)
        sys.exit(2)
