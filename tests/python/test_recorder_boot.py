"""A program started through _boot.py sees, prints and returns what it does under plain Python."""

import json
import os
import signal
import subprocess
import sys

import pytest

INTROSPECT = """
import sys, __main__
print(sys.argv, sys.path[:2], __name__, __file__, __package__, __spec__ and __spec__.name, input())
print(sorted(name for name in vars(__main__) if name != "__annotations__"), vars(__main__) is globals())
print([name for name in __import__("os").environ if name.startswith("GRADSAN_T") and "THIRD" not in name])
print("torch" in sys.modules)
"""


@pytest.fixture
def python(root, tmp_path):
    def run(*args, watched=True, flags=(), env=None, start=subprocess.run, **options):
        boot = [root / "python" / "gradsan" / "_boot.py"] if watched else []
        variables = {"GRADSAN_TRACE": str(tmp_path / "t.gradtrace"), "GRADSAN_PROBE": "0"} if watched else {}
        if start is subprocess.run:
            options = {"input": "typed\n", "timeout": 120, **options}
        return start(
            [sys.executable, *flags, *boot, *args],
            cwd=tmp_path,
            env={**os.environ, **variables, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    return run


def events(folder):
    return [json.loads(line) for line in (folder / "t.gradtrace").read_text().splitlines()]


def same(python, *args):
    plain, watched = python(*args, watched=False), python(*args)
    assert (watched.returncode, watched.stdout, watched.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )
    return watched


@pytest.mark.parametrize(
    "command", [["app/main.py"], ["-m", "app.main"], ["-m", "app"], ["app"], ["link.py"]]
)
def test_the_program_sees_itself(python, tmp_path, command):
    (tmp_path / "app").mkdir()
    for name in ("main.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(INTROSPECT)
    (tmp_path / "link.py").symlink_to(tmp_path / "app" / "main.py")
    assert same(python, *command, "-m", "a b").returncode == 0
    assert [event["e"] for event in events(tmp_path)] == ["header", "end"]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("import os; os._exit(5)", 5),
        ("def f():\n    1 / 0\ntry:\n    f()\nexcept Exception as e:\n    raise ValueError('é') from e", 1),
        ("def broken(:", 1),
        ("import sys; sys.excepthook = lambda k, e, tb: print(tb.tb_lineno, tb.tb_next is None)\n1 / 0", 1),
        ("raise KeyboardInterrupt", 130),
        ("import atexit; atexit.register(print, 'bye')", 0),
    ],
)
@pytest.mark.parametrize("command", [["main.py"], ["-m", "main"]])
def test_the_program_ends_as_it_would(python, tmp_path, source, code, command):
    (tmp_path / "main.py").write_text(source, encoding="utf-8")
    same(python, *command)
    assert events(tmp_path)[-1]["exit_code"] == code


def test_a_traceback_through_pytorch_shows_nothing_of_the_recorder(python, tmp_path):
    source = "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch\nprint(torch.get_num_threads())\n"
    (tmp_path / "main.py").write_text(
        source + "torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(1, 3))\n"
    )
    assert "shapes cannot be multiplied" in same(python, "main.py").stderr
    (error,) = [event for event in events(tmp_path) if event["e"] == "error"]
    assert (error["kind"], error["op"], error["fatal"]) == ("shape", "addmm", True)


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        (["main.py"], {"flags": ["-S"]}, "has no PyTorch"),
        (["main.py"], {"env": {"PYTHONPATH": "old"}}, "PyTorch 2.5.1, and gradsan needs 2.6"),
        (["absent.py"], {}, "absent.py does not exist"),
        (["-m", "absent"], {}, "no module named absent"),
        (["main.py"], {"env": {"GRADSAN_STEPS": "many"}}, "GRADSAN_STEPS must be a whole number"),
        (["main.py"], {"env": {"GRADSAN_TRACE": "absent/t.gradtrace"}}, "No such file or directory"),
    ],
)
def test_what_prevents_a_start_gets_one_line(python, tmp_path, args, options, cause):
    (tmp_path / "main.py").write_text("print('ran')")
    (tmp_path / "old" / "torch").mkdir(parents=True)
    (tmp_path / "old" / "torch" / "__init__.py").touch()
    (tmp_path / "old" / "torch" / "version.py").write_text("__version__ = '2.5.1'\n")
    result = python(*args, **options)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and line.startswith("gradsan: ") and cause in line
    assert not (tmp_path / "t.gradtrace").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_no_finding(python, cli, tmp_path, number):
    (tmp_path / "main.py").write_text(
        "import time, torch\n"
        "y = torch.ones(3, requires_grad=True).exp()\n"
        "y.data.mul_(2)\n"
        "y.sum().backward()\n"
        "x = torch.arange(8.0)\n"
        "x[1:5] = x[::2]\n"
        "print('ready', flush=True)\n"
        "time.sleep(100)\n"
    )
    with python(
        "main.py", start=subprocess.Popen, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as program:
        assert program.stdout.readline() == "ready\n"
        program.send_signal(number)
        assert program.wait(60) == -number
    assert cli.json("lint", tmp_path / "t.gradtrace").findings == [
        ("saved-tensor-corrupted", 3),
        ("overlapping-write", 6),
    ]
