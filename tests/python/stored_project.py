"""The stored trace of tests/fixtures, placed in a test's folder as if it had been recorded there.

With it the command line can be tested in milliseconds, without starting PyTorch.
"""

import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"
RECORDED_IN = "/project"

CORRUPTED = "saved-tensor-corrupted"
MISMATCH = "gradient-mismatch"
STALE = "stale-gradient"
ALL_RULES = {CORRUPTED, MISMATCH, STALE}
CORRUPTING_LINE = "hidden.data.clamp_(0.4, 0.6)"


def rules_of(result):
    return {rule for rule, _ in result.findings}


def one_line(result, *words):
    """Asserts a refusal: status 2 and one line on stderr, which has the words."""
    assert (result.status, result.stdout) == (2, ""), result
    assert result.stderr.startswith("gradsan: ") and result.stderr.count("\n") == 1, result.stderr
    for word in words:
        assert str(word) in result.stderr, result.stderr


@dataclass
class Project:
    folder: Path
    cli: object

    def __post_init__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / ".git").mkdir(exist_ok=True)
        self.trace = self.folder / "run.gradtrace"
        self.values = self.folder / "run.gradtrace.values"
        text = (FIXTURES / "run.gradtrace").read_text(encoding="utf-8")
        self.trace.write_text(text.replace(RECORDED_IN, json.dumps(str(self.folder))[1:-1]), encoding="utf-8")
        shutil.copy(FIXTURES / "run.gradtrace.values", self.values)

    def __call__(self, *args, **options):
        return self.cli(*args, **{"cwd": self.folder, **options})

    def check(self, *args, command="check", **options):
        return self.cli.json(command, *args, self.trace, **{"cwd": self.folder, **options})

    def events(self):
        return [json.loads(line) for line in self.trace.read_text(encoding="utf-8").splitlines()]

    def write_events(self, events):
        self.trace.write_text("".join(json.dumps(event) + "\n" for event in events), encoding="utf-8")

    def edit_line(self, old, new):
        """Changes a source line in the trace, as recording the edited program would."""
        events, mention = [], []
        for event in self.events():
            events.append(event)
            if event["e"] == "site" and event["text"].strip() == old:
                event["text"] = new
                mention = [{"e": "mention", "site": event["id"], "what": "ignore"}]
                events += mention if "gradsan" in new else []
        assert mention, f"no site has the line {old!r}"
        self.write_events(events)

    def stand_in(self, script="", complete=True):
        """An executable that writes the trace, as a program on the engine does, and then runs `script`."""
        trace = shlex.quote(str(self.trace))
        program = self.folder / "program"
        program.write_text(
            f'#!/bin/sh\ncp {trace}.values "$GRADSAN_TRACE.values"\n'
            f'head -n -{0 if complete else 1} {trace} > "$GRADSAN_TRACE"\n{script}\n'
        )
        program.chmod(0o755)
        return program
