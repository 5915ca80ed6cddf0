"""Records the labelled cases and the samples as seeds for the fuzzer: make_seeds.py GRADSAN FOLDER."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LARGEST_SEED = 64_000  # bytes; a larger input takes too long under the sanitizers


def write_seed(trace, seed):
    values = Path(f"{trace}.values")
    data = trace.read_bytes() + b"\0" + (values.read_bytes() if values.exists() else b"")
    if len(data) <= LARGEST_SEED:
        seed.write_bytes(data)


def record(gradsan, program, seed):
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "seed.gradtrace")
        command = [gradsan, "record", "--python", sys.executable, "--stop-after", "3", "-o", trace, program]
        subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if trace.exists():
            write_seed(trace, seed)


def main():
    gradsan, folder = (Path(argument).resolve() for argument in sys.argv[1:])
    if folder.is_dir():
        return
    programs = sorted([*ROOT.glob("tests/cases/**/*.py"), *ROOT.glob("samples/python/*.py")])
    programs = [program for program in programs if "fixed" not in program.name]
    print(f"recording {len(programs)} programs into {folder}", file=sys.stderr)
    draft = folder.with_suffix(".incomplete")
    draft.mkdir(parents=True, exist_ok=True)
    for trace in ROOT.glob("tests/fixtures/*/*.gradtrace"):
        write_seed(trace, draft / f"{trace.parent.name}-{trace.stem}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda p: record(gradsan, p, draft / f"{p.parent.name}-{p.stem}"), programs))
    draft.rename(folder)


if __name__ == "__main__":
    main()
