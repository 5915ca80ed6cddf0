"""Random programs of views, in-place writes and ops give PyTorch's gradients and errors on the engine.

Each program is drawn while PyTorch runs it, so that most of its steps are valid, and
tests/parity/interpreter.cpp then runs the same steps. A program goes on after an error in a forward step,
which changes nothing.
"""

import collections
import math
import random
import subprocess

import pytest
import torch


def ramp(numbers):
    count = math.prod(numbers[1:])
    return torch.sin(torch.arange(count, dtype=torch.float64) + numbers[0]).view(numbers[1:]).clone()


def third_mask(x):
    return (torch.arange(x.numel()) % 3 == 0).view(x.shape)


def second_order(a, b):
    [first] = torch.autograd.grad(a.sin().sum(), b, create_graph=True)
    return torch.autograd.grad(first.sin().sum(), b, retain_graph=True)[0].flatten().tolist()


MAKERS = {
    "leaf": lambda a, b, n: ramp(n).requires_grad_(),
    "constant": lambda a, b, n: ramp(n),
    "select": lambda a, b, n: a.select(*n),
    "slice": lambda a, b, n: torch.ops.aten.slice(a, *n),
    "transpose": lambda a, b, n: a.transpose(*n),
    "unsqueeze": lambda a, b, n: a.unsqueeze(*n),
    "squeeze": lambda a, b, n: a.squeeze(),
    "diagonal": lambda a, b, n: a.diagonal(*n),
    "expand": lambda a, b, n: a.expand(n),
    "unfold": lambda a, b, n: a.unfold(*n),
    "view": lambda a, b, n: a.view(n),
    "reshape": lambda a, b, n: a.reshape(n),
    "chunk": lambda a, b, n: a.chunk(2, *n)[-1],
    "unbind": lambda a, b, n: a.unbind(*n)[0],
    "detach": lambda a, b, n: a.detach(),
    "data": lambda a, b, n: a.data,
    "clone": lambda a, b, n: a.clone(),
    "contiguous": lambda a, b, n: a.contiguous(),
    "tanh": lambda a, b, n: a.tanh(),
    "sin": lambda a, b, n: a.sin(),
    "scale": lambda a, b, n: a * 0.75,
    "sum": lambda a, b, n: a.sum(n),
    "add": lambda a, b, n: a + b,
    "mul": lambda a, b, n: a * b,
    "mm": lambda a, b, n: a.mm(b),
    "stack": lambda a, b, n: torch.stack([a.contiguous(), b.contiguous()]),
    "index": lambda a, b, n: a[torch.tensor(n)].contiguous(),
    "mask": lambda a, b, n: a[third_mask(a)],
}
WRITES = {
    "add_": lambda a, b, n: a.add_(b),
    "mul_": lambda a, b, n: a.mul_(b),
    "copy_": lambda a, b, n: a.copy_(b),
    "scale_": lambda a, b, n: a.mul_(0.5),
    "tanh_": lambda a, b, n: a.tanh_(),
    "fill_": lambda a, b, n: a.fill_(0.25),
    "zero_": lambda a, b, n: a.zero_(),
    "masked_fill_": lambda a, b, n: a.masked_fill_(third_mask(a), 0.5),
    "index_put_": lambda a, b, n: a.index_put_((torch.tensor(n),), b, accumulate=True),
}
REPORTS = {
    "backward": lambda a, b, n: a.sin().sum().backward(retain_graph=bool(n[0])) or [],
    "second_order": lambda a, b, n: second_order(a, b),
    "values": lambda a, b, n: a.flatten().tolist(),
    "state": lambda a, b, n: [a._version, a.requires_grad],
    "grad": lambda a, b, n: [] if a.grad is None else a.grad.flatten().tolist(),
}
BINARY = {"add", "mul", "mm", "stack", "add_", "mul_", "copy_", "index_put_"}


def draw_numbers(rng, op, a):
    """None where the op does not apply to `a`."""
    if op in ("leaf", "constant"):
        return [rng.randrange(100), *rng.choice([(3, 3), (3, 3), (3,), (2, 3), (2, 3, 3), ()])]
    if op in ("view", "reshape"):
        return rng.choice([[-1], [-1, 3], [3, -1], [1, -1], list(a.shape[::-1])])
    if op == "expand":
        return [2, *a.shape] if a.numel() < 20 else None
    if op in ("diagonal", "unsqueeze"):
        return [rng.choice([0, 0, -1])]
    if op not in (
        "select",
        "slice",
        "transpose",
        "unfold",
        "chunk",
        "unbind",
        "sum",
        "index",
        "index_put_",
        "mask",
    ):
        return []
    if a.dim() == 0 or a.numel() == 0:
        return None
    dim = rng.randrange(a.dim())
    size, start = a.size(dim), rng.randrange(a.size(dim))
    return {
        "select": [dim, start],
        "slice": [dim, start, rng.randint(start + 1, size), rng.randint(1, 2)],
        "transpose": [dim, rng.randrange(a.dim())],
        "unfold": [dim, rng.randint(1, size), rng.randint(1, 2)],
        "index": [rng.randrange(a.size(0)) for _ in range(3)],
        "index_put_": [rng.randrange(a.size(0)) for _ in range(3)],
    }.get(op, [dim])


def addresses(x):
    cells = torch.arange(x.untyped_storage().nbytes() // 8)
    return cells.as_strided(x.shape, x.stride(), x.storage_offset()).flatten().tolist()


def is_dense(x):
    return sorted(addresses(x)) == list(range(x.storage_offset(), x.storage_offset() + x.numel()))


def is_unspecified(op, a, b):
    """Whether the write depends on the order of its elements, and PyTorch lets it pass."""
    written = addresses(a)
    if not written or b.numel() == 0:
        return True
    expanded = any(size > 1 and stride == 0 for size, stride in zip(a.shape, a.stride(), strict=True))
    if len(set(written)) < len(written):
        return not expanded or op in ("masked_fill_", "index_put_", "fill_", "zero_", "copy_")
    if op not in BINARY or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    if op in ("index_put_", "copy_") and written[0] == addresses(b)[0]:
        return True
    if not set(written) & set(addresses(b)) or (a.shape == b.shape and written == addresses(b)):
        # PyTorch compares even the strides of dimensions of size 1, which are arbitrary.
        return op == "index_put_" or (written == addresses(b) and a.stride() != b.stride())
    return op == "index_put_" or not (is_dense(a) and is_dense(b))


class Program:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.tensors, self.leaves, self.steps = [], [], []
        for op in ("leaf", "leaf", "constant"):
            self.run(op, numbers=draw_numbers(self.rng, op, None))
        self.run("scale", 0)
        for _ in range(self.rng.randint(4, 16)):
            self.add_random_step()
        self.finish()

    def run(self, op, first=0, second=0, numbers=(), grad_mode=True):
        a, b = (self.tensors[i] if self.tensors else None for i in (first, second))
        try:
            with torch.set_grad_enabled(grad_mode):
                result = {**MAKERS, **WRITES, **REPORTS}[op](a, b, list(numbers))
        except (RuntimeError, IndexError) as error:
            result = error
        if op in MAKERS and not isinstance(result, Exception):
            self.leaves += [len(self.tensors)] * (op == "leaf")
            self.tensors.append(result)
        line = " ".join(map(str, [int(grad_mode), op, first, second, *numbers]))
        self.steps.append((line, [] if isinstance(result, torch.Tensor) else result))
        return not isinstance(result, Exception)

    def pick(self, candidates=None):
        candidates = candidates or range(len(self.tensors))
        return self.rng.choices(candidates, weights=[(i + 1) ** 2 for i in candidates])[0]

    def add_random_step(self):
        op = self.rng.choice(list(WRITES if self.rng.random() < 0.3 else MAKERS))
        first = self.pick()
        a = self.tensors[first]
        fitting = [
            i for i, b in enumerate(self.tensors) if b.shape == a.shape[a.dim() - b.dim() :] and i != first
        ]
        second = self.pick(fitting if self.rng.random() < 0.9 else None)
        numbers = draw_numbers(self.rng, op, a)
        if numbers is None or (op in WRITES and is_unspecified(op, a, self.tensors[second])):
            return
        self.run(op, first, second, numbers, grad_mode=op == "leaf" or self.rng.random() < 0.9)

    def finish(self):
        for index in range(len(self.tensors)):
            self.run("values", index, grad_mode=False)
            self.run("state", index)
        roots = [i for i, x in enumerate(self.tensors) if x.requires_grad and i not in self.leaves]
        if self.rng.random() < 0.3:
            self.run("second_order", self.pick(roots), self.rng.choice(self.leaves))
        # A pass that fails has accumulated a part that depends on the order of the nodes.
        if all(self.run("backward", self.pick(roots), numbers=[self.rng.randrange(2)]) for _ in range(2)):
            for index in self.leaves:
                self.run("grad", index)


def agrees(expected, answer):
    if isinstance(expected, Exception) or answer.startswith("raises"):
        return isinstance(expected, Exception) and answer.startswith("raises")
    return [float(word) for word in answer.split()[:-1]] == pytest.approx(
        [*map(float, expected)], rel=1e-9, abs=1e-11
    )


def compare(build_dir, seeds):
    """Returns how often each kind of outcome was compared."""
    programs = {seed: Program(seed).steps for seed in seeds}
    text = "".join("reset\n" + "".join(line + "\n" for line, _ in steps) for steps in programs.values())
    done = subprocess.run(
        [build_dir / "bin/parity_interpreter"], input=text, capture_output=True, text=True, check=True
    )
    answers = iter(done.stdout.splitlines())
    outcomes, differences = collections.Counter(), []
    for seed, steps in programs.items():
        rows = [(line, expected, next(answers)) for line, expected in steps]
        for line, _, answer in rows:
            outcomes[line.split()[1], answer.startswith("raises")] += 1
        if wrong := next((row for row in rows if not agrees(*row[1:])), None):
            shown = "; ".join(
                line + " !" * isinstance(result, Exception)
                for line, result in steps
                if line.split()[1] not in ("values", "state", "grad")
            )
            differences.append(
                f"seed {seed}: {shown}\n  at {wrong[0]}\n"
                f"  PyTorch: {wrong[1]!s:.300}\n  engine: {wrong[2]:.300}"
            )
    assert not differences, f"{len(differences)} programs differ:\n" + "\n".join(
        sorted(differences, key=len)[:5]
    )
    return outcomes


def test_random_programs_agree(build_dir):
    outcomes = compare(build_dir, range(1500))
    for op in [*WRITES, "backward", "second_order"]:
        assert min(outcomes[op, False], outcomes[op, True]) >= 10, (op, outcomes)
    assert outcomes["grad", False] > 1500


@pytest.mark.slow
def test_many_more_random_programs_agree(build_dir):
    compare(build_dir, range(1500, 20_000))
