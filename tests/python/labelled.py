"""Programs whose bugs are marked by comments, and how gradsan's reports on them are judged.

`# expect: RULE` marks the line of a finding. Several `# expect-any: RULE` lines of one rule mean one finding
on any of them. `# note: RULE` asks for a note on that line. Any other warning or error fails the program.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "cases"
LABEL = re.compile(r"\s*# (expect|expect-any|note): ([a-z-]+)\s*$")


@dataclass(frozen=True)
class Case:
    name: str
    source: str  # without its labels
    bugs: tuple[tuple[str, frozenset[int]], ...]  # for each, the rule and the lines that may be blamed
    notes: tuple[tuple[str, int], ...]


def parse(name, text):
    bugs, choices, notes, lines = [], {}, [], []
    for number, line in enumerate(text.splitlines(), 1):
        kind, rule = label.groups() if (label := LABEL.search(line)) else ("", "")
        if kind == "expect":
            bugs.append((rule, frozenset([number])))
        elif kind == "expect-any":
            choices.setdefault(rule, set()).add(number)
        elif kind == "note":
            notes.append((rule, number))
        lines.append(LABEL.sub("", line))
    bugs += [(rule, frozenset(numbers)) for rule, numbers in choices.items()]
    return Case(name, "\n".join(lines) + "\n", tuple(bugs), tuple(notes))


def load(*patterns):
    paths = sorted({path for pattern in patterns for path in CASES.glob(pattern + ".py")})
    return [parse(path.name.removesuffix(".py"), path.read_text(encoding="utf-8")) for path in paths]


def run_all(cases, folder, mode, python=sys.executable, env=None):
    """Runs each case under a neutral name. Returns the paths of the programs, by the names of the cases."""
    programs = {}
    for case in cases:
        programs[case.name] = Path(folder, case.name, "program.py")
        programs[case.name].parent.mkdir(parents=True, exist_ok=True)
        programs[case.name].write_text(case.source, encoding="utf-8")
    command = [python, Path(__file__).with_name("warm_fork.py"), mode, *programs.values()]
    subprocess.run(command, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, check=True)
    return programs


def record_all(gradsan, cases, folder, python=sys.executable):
    """Returns the paths of the traces, by the names of the cases."""
    listed = subprocess.run([gradsan, "ops"], capture_output=True, text=True, check=True).stdout
    ops = ",".join(line.split()[0] for line in listed.splitlines())
    programs = run_all(cases, folder, "record", python, {"GRADSAN_OPS": ops})
    return {name: program.with_suffix(".gradtrace") for name, program in programs.items()}


def analyze(gradsan, trace, command="check"):
    """Returns the exit status and the report."""
    done = subprocess.run(
        [gradsan, command, "--format", "json", trace.name], cwd=trace.parent, capture_output=True, check=False
    )
    assert done.stdout, f"no report, status {done.returncode}: {done.stderr.decode(errors='replace')}"
    return done.returncode, json.loads(done.stdout)


def fault(case, status, report):
    """What is wrong with the report on a case, or None."""
    found = [f for f in report["findings"] if f["severity"] != "note"]
    got = ", ".join(f"{f['rule']} at line {f['line']}" for f in found) or "nothing"
    for rule, lines in case.bugs:
        if not any(
            f["rule"] == rule and f["line"] in lines and f["file"].endswith("program.py") for f in found
        ):
            return f"missed {rule} at line {min(lines)}; got {got}"
    if len(found) > len(case.bugs):
        return f"{len(case.bugs)} bugs; got {got}"
    notes = {(f["rule"], f["line"]) for f in report["findings"] if f["severity"] == "note"}
    if not notes.issuperset(case.notes):
        return f"missed the notes {sorted(set(case.notes) - notes)}; got {sorted(notes)}"
    if status != (1 if found else 0):
        return f"exit status {status}: {report['program']}"
    if report["program"].get("exit_code") and not found:
        return f"the program failed: {report['program']}"
    return None
