"""The gradient check against one PyTorch pass, against `gradcheck`, and at ten times the size.

Give `quick` to leave out `gradcheck`, which takes minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from processes import GRADSAN, ROOT, measure

MILLION = ROOT / "tests" / "programs" / "check" / "million.py"
sys.path.insert(0, str(MILLION.parent))
import million  # noqa: E402

WRONG = """
import torch

class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return {forward}

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * {slope}

def loss(x):
    return Wrong.apply(x).sum()

torch.manual_seed(0)
x = torch.randn(100_000, dtype=torch.float64, requires_grad=True)
loss(x).backward()
"""
# gradcheck runs the forward 200,000 times, so the ratio follows its cost: the model's own, and a cheaper one.
# The errors are gross, since gradcheck passes smaller ones at this size.
FUNCTIONS = {"x * x.sigmoid()": "8 * x.sigmoid()", "x**3": "2 * x"}


def check(folder, program, *arguments, wrong):
    """The fastest of five runs of `gradsan check` on a trace of the program."""
    trace = Path(folder, "pass.gradtrace")
    measure(GRADSAN, "record", "--python", sys.executable, "-o", trace, program, *arguments)
    return min(measure(GRADSAN, "check", "--strict", trace, status=int(wrong)) for _ in range(5))


def one_pass(width):
    step = million.make_step("none", 0, width)
    times = []
    for _ in range(20):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def against_pytorch(folder):
    print(
        f"{'parameters':>10} {'backward':>9} {'PyTorch':>9} {'check':>9} {'ratio':>6} {'memory':>9}"
        "   target: ratio <= 30"
    )
    right = []
    for width, faults in ((500, ["none", "scale", "element", "zeros"]), (1581, ["none", "scale"])):
        for fault in faults:
            seconds, memory = check(folder, MILLION, fault, "0", str(width), wrong=fault != "none")
            peer = one_pass(width)
            print(
                f"{4 * width * (width + 1):10,} {'right' if fault == 'none' else fault:>9} "
                f"{1000 * peer:6.1f} ms {1000 * seconds:6.0f} ms {seconds / peer:6.1f} {memory:5.0f} MiB"
            )
            if fault == "none":
                right.append((seconds, memory))
    print(
        f"ten times the parameters: {right[1][0] / right[0][0]:.1f} times the time, "
        f"{right[1][1] / right[0][1]:.1f} times the memory"
    )


def against_gradcheck(folder, forward, slope):
    program, source = Path(folder, "wrong.py"), WRONG.format(forward=forward, slope=slope)
    program.write_text(source)
    seconds, _ = check(folder, program, wrong=True)
    scope = {}
    exec(source, scope)
    start = time.perf_counter()
    try:
        torch.autograd.gradcheck(scope["loss"], scope["x"], fast_mode=True)
        sys.exit("gradcheck passed the wrong backward")
    except RuntimeError:
        peer = time.perf_counter() - start
    print(
        f"wrong backward of {forward} over 100,000 elements: gradcheck(fast_mode=True) {peer:.1f} s, "
        f"check {1000 * seconds:.0f} ms, {peer / seconds:,.0f} times faster   target: >= 1,000"
    )


with tempfile.TemporaryDirectory() as scratch:
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, batch {million.BATCH}")
    against_pytorch(scratch)
    if "quick" not in sys.argv:
        for function in FUNCTIONS.items():
            against_gradcheck(scratch, *function)
