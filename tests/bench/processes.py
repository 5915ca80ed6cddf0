"""Time and peak memory of a whole command, for the benchmarks."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GRADSAN = Path(os.environ.get("GRADSAN_BUILD_DIR", ROOT / "build")) / "bin" / "gradsan"

# A child's peak memory starts from that of its parent, so a small Python stands between them.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


def measure(*command, status=0, show=False):
    """Seconds from start to exit, and peak MiB. Ends the benchmark if the exit status is another one."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *command], capture_output=True, text=True, check=True
    )
    seconds, memory, actual = map(float, done.stdout.split())
    if actual != status:
        sys.exit(f"{' '.join(map(str, command))} ended with status {actual:.0f}:\n{done.stderr}")
    if show:
        print(done.stderr.rstrip())
    return seconds, memory
