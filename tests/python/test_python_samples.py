"""Each Python sample shows its bug on the marked line, as its C++ namesake does, and its fix is verified."""

import contextlib
import re
import runpy
import warnings
from pathlib import Path

import pytest

import gradsan

SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "python"
NAMES = sorted(path.stem.removesuffix("_fixed") for path in SAMPLES.glob("*_fixed.py"))


def watch(path):
    with contextlib.suppress(RuntimeError, IndexError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with gradsan.watch(show=False) as report:
            alive_to_the_end = runpy.run_path(str(path))  # noqa: F841
    return report


def expected(path):
    lines = enumerate(path.read_text().splitlines(), 1)
    return [(label[1], number) for number, line in lines if (label := re.search(r"# expect: (\S+)", line))]


@pytest.mark.parametrize("name", NAMES)
def test_the_bug_is_found_on_its_line(name):
    report = watch(SAMPLES / f"{name}.py")
    assert [(f.rule, f.line) for f in report.findings] == expected(SAMPLES / f"{name}.py") != [], report


@pytest.mark.parametrize("name", NAMES)
def test_the_fix_is_verified(name):
    report = watch(SAMPLES / f"{name}_fixed.py")
    assert report.passed, report


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bug_in_cpp_breaks_the_same_rule(name, cli, build_dir):
    result = cli.json("run", build_dir / "bin" / name)
    assert [rule for rule, _ in result.findings] == [rule for rule, _ in expected(SAMPLES / f"{name}.py")]
