"""Forward plus backward on 4 x 4 tensors: the engine beside libtorch, and recorded beside unrecorded.

Both libraries run engine_tiny.cpp, in turns, and the run fails if their gradients differ. libtorch is that of
this Python; building against it takes about a minute the first time.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("engine_tiny.cpp")
BUILD_DIR = Path(os.environ.get("GRADSAN_BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))
LIBTORCH_TARGET = 0.2
RECORDING_TARGET = 3.0
TURNS = 7


def build_against_libtorch():
    program = BUILD_DIR / "bin" / f"libtorch_tiny-{torch.__version__}"
    if program.exists() and program.stat().st_mtime > SOURCE.stat().st_mtime:
        return program
    print(f"building {SOURCE.name} against libtorch {torch.__version__}", file=sys.stderr)
    package = Path(torch.__file__).parent
    # Conda keeps libtorch in the environment's own folders, and wheels inside the package.
    roots = [Path(sys.prefix), package] if (package / "lib/libc10.so").is_symlink() else [package]
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-O2",
        "-DWITH_LIBTORCH",
        str(SOURCE),
        "-o",
        str(program),
    ]
    command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    for root in roots:
        command += ["-isystem", f"{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    subprocess.run([*command, "-ltorch_cpu", "-lc10"], check=True)
    return program


def run(program, passes, **variables):
    """{workload: (microseconds per op, checksum)}"""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}
    output = subprocess.run(
        [program, str(passes)], env=environment, check=True, capture_output=True, text=True
    )
    rows = (line.split() for line in output.stdout.splitlines())
    return {name: (float(time), float(checksum)) for name, time, checksum in rows}


def main():
    engine, libtorch = BUILD_DIR / "bin" / "engine_tiny", build_against_libtorch()
    turns = []
    with tempfile.TemporaryDirectory() as folder:
        recording = {"GRADSAN_TRACE": f"{folder}/tiny.gradtrace", "GRADSAN_STEPS": "all"}
        for _ in range(TURNS):
            turns.append((run(libtorch, 200), run(engine, 1000), run(engine, 1000, **recording)))

    print(f"microseconds of processor time per op, median of {TURNS} turns; libtorch {torch.__version__}")
    print(
        f"{'workload':<12} {'libtorch':>9} {'engine':>7} {'ratio':>6} {'target':>7}"
        f" {'recorded':>9} {'ratio':>6} {'target':>7}"
    )
    for name in turns[0][0]:
        checksums = [side[name][1] for side in turns[0]]
        if not math.isclose(checksums[0], checksums[1], rel_tol=1e-9) or checksums[1] != checksums[2]:
            sys.exit(f"{name}: the gradients differ: {checksums}")
        theirs, ours, recorded = (
            statistics.median(turn[side][name][0] for turn in turns) for side in range(3)
        )
        print(
            f"{name:<12} {theirs:9.2f} {ours:7.2f} {ours / theirs:6.2f} {LIBTORCH_TARGET:7.2f}"
            f" {recorded:9.2f} {recorded / ours:6.2f} {RECORDING_TARGET:7.2f}"
        )


if __name__ == "__main__":
    main()
