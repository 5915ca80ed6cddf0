"""Times `gradsan graph -o FILE.svg`, gradient check included, and counts the boxes of each default graph.

The library models need GRADSAN_THIRD_PARTY_PYTHON.
"""

import os
import sys
import tempfile
from pathlib import Path

from processes import GRADSAN, ROOT, measure

PROGRAMS = ROOT / "tests" / "programs"


def main():
    programs = [
        (path, sys.executable)
        for path in [*sorted(PROGRAMS.glob("*.py")), PROGRAMS / "graph" / "unrolled.py"]
    ]
    if python := os.environ.get("GRADSAN_THIRD_PARTY_PYTHON"):
        programs += [(path, python) for path in sorted(PROGRAMS.glob("third_party/*.py"))]
    print(f"{'program':<16}{'boxes':>6}{'seconds':>9}{'--no-check':>12}   (targets: 80 boxes, 5 s)")
    for program, python in programs:
        with tempfile.TemporaryDirectory() as folder:
            trace, picture = Path(folder, "t.gradtrace"), Path(folder, "graph.svg")
            measure(GRADSAN, "record", "--python", python, "-o", trace, program)
            unchecked, _ = measure(GRADSAN, "graph", "--no-check", trace, "-o", picture)
            seconds, _ = measure(GRADSAN, "graph", trace, "-o", picture)
            boxes = picture.read_text(encoding="utf-8").count('class="node')
        print(f"{program.stem:<16}{boxes:>6}{seconds:>9.2f}{unchecked:>12.2f}", flush=True)


if __name__ == "__main__":
    main()
