"""Runs clang-tidy over batches of source files.

Nearly all of clang-tidy's time on a small file goes to the headers, so files with the same compiler options
are included into one translation unit. Files whose private names collide are moved to another batch.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LARGEST_BATCH = 40
# Options that are gcc's or differ for each file, and would only split batches.
UNSHARED = ("-O", "-W", "-f", "-DGRADSAN_OP_FILE=")
# The types, constants and functions at namespace level, as far as the formatter's layout shows them.
DEFINITION = re.compile(
    r"^(?:struct|class|enum class|enum) (\w+) [{:]"
    r"|^(?!using|namespace)\w[\w:<>,&* ]* (\w+)(?:\[\])?(?:\(| =|\{|;)",
    re.M,
)
RAW_STRING = re.compile(r'R"(\w*)\(.*?\)\1"', re.S)
COMPILE_ERROR = re.compile(r"^(.*?):\d+:\d+: error: .*\[clang-diagnostic-error\]$", re.M)


@dataclass(frozen=True)
class Batch:
    options: tuple[str, ...]
    files: tuple[Path, ...]


def options_by_file(build: Path) -> dict[Path, tuple[str, ...]]:
    entries = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    options = {}
    for entry in entries:
        words = shlex.split(entry["command"])
        words = words[1 : words.index("-o")]
        options[Path(entry["file"]).resolve()] = tuple(w for w in words if not w.startswith(UNSHARED))
    return options


def defined_names(file: Path) -> set[str]:
    code = RAW_STRING.sub("", file.read_text(encoding="utf-8"))
    return {kind or other for kind, other in DEFINITION.findall(code)}


def make_batches(files: list[Path], options: dict[Path, tuple[str, ...]]) -> list[Batch]:
    groups: list[tuple[tuple[str, ...], list[Path], set[str]]] = []
    for file in files:
        names = defined_names(file)
        for group_options, members, taken in groups:
            if group_options == options[file] and len(members) < LARGEST_BATCH and not names & taken:
                members.append(file)
                taken |= names
                break
        else:
            groups.append((options[file], [file], names))
    return [Batch(group_options, tuple(members)) for group_options, members, _ in groups]


def run_tidy(batch: Batch) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as unit:
        unit.write("".join(f'#include "{file}"\n' for file in batch.files))
        unit.flush()
        command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name]
        return subprocess.run([*command, "--", *batch.options], capture_output=True, text=True, check=False)


def split_on_collision(batch: Batch, output: str) -> list[Batch]:
    """The batches to try instead; none if the batch compiled, or is one file, whose errors are its own."""
    blamed = {Path(name) for name in COMPILE_ERROR.findall(output)}
    if not blamed or len(batch.files) == 1:
        return []
    moved = tuple(file for file in batch.files if file in blamed)
    if len(moved) in (0, len(batch.files)):
        moved = batch.files[len(batch.files) // 2 :]
    kept = tuple(file for file in batch.files if file not in moved)
    return [Batch(batch.options, kept), Batch(batch.options, moved)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the folder with compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", nargs="+", type=Path, help="headers are checked through their sources")
    arguments = parser.parse_args()

    options = options_by_file(arguments.build)
    sources = [file.resolve() for file in arguments.files if file.suffix == ".cpp"]
    for file in sources:
        if file not in options:
            print(f"clang-tidy skips {file}, which is not part of this build", file=sys.stderr)
    batches = make_batches([file for file in sources if file in options], options)

    failed = False
    with ThreadPoolExecutor(arguments.jobs) as pool:
        running = {pool.submit(run_tidy, b): b for b in sorted(batches, key=lambda b: -len(b.files))}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                result = future.result()
                retries = split_on_collision(running.pop(future), result.stdout)
                running.update({pool.submit(run_tidy, batch): batch for batch in retries})
                if result.returncode != 0 and not retries:
                    failed = True
                    print(result.stdout or result.stderr, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
