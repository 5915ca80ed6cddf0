"""Forward plus backward of three float64 models of a million parameters: the engine beside PyTorch.

Both sides compute the same model from the same numbers; the run fails if their losses or gradients differ.
They take turns, so that a change in the machine's load reaches both.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F

BUILD_DIR = Path(os.environ.get("GRADSAN_BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))
TARGET = 1.5
PASSES_PER_TURN = 4
# Idle OpenMP and OpenBLAS threads spin for a while, and would take cores from the other side.
PAUSE_SECONDS = 0.25


def pattern(sizes, seed):
    position = torch.arange(math.prod(sizes), dtype=torch.float64)
    return torch.sin(position * position % 10007 + seed).view(sizes)


def layer(parameters, *sizes):
    for shape in (sizes, sizes[:1]):
        parameters.append(
            (pattern(shape, len(parameters)) / math.sqrt(math.prod(shape[1:]))).requires_grad_()
        )
    return parameters[-2:]


def mlp(parameters):
    first, second, head = (layer(parameters, *sizes) for sizes in [(768, 784), (512, 768), (10, 512)])
    x, labels = pattern((128, 784), 0.5), torch.arange(128) % 10
    return lambda: F.cross_entropy(
        F.linear(F.linear(F.linear(x, *first).relu(), *second).relu(), *head), labels
    )


def cnn(parameters):
    widths = [(32, 3), (64, 32), (128, 64), (256, 128), (256, 256)]
    stages = [(layer(parameters, *pair, 3, 3), layer(parameters, pair[0])) for pair in widths]
    head = layer(parameters, 10, 256)
    images, labels = pattern((16, 3, 32, 32), 0.5), torch.arange(16) % 10

    def loss():
        x = images
        for kernel, norm in stages:
            x = F.batch_norm(F.conv2d(x, *kernel, padding=1), None, None, *norm, training=True).relu()
            if x.size(2) > 4:
                x = F.max_pool2d(x, 2)
        return F.cross_entropy(F.linear(x.mean((2, 3)), *head), labels)

    return loss


def transformer(parameters):
    batch, length, width, heads = 8, 128, 288, 6
    shapes = [(width,), (3 * width, width), (width, width), (width,), (4 * width, width), (width, 4 * width)]
    norm1, qkv, mix, norm2, up, down = (layer(parameters, *sizes) for sizes in shapes)
    x, target = pattern((batch, length, width), 0.5), pattern((batch, length, width), 1.5)

    def loss():
        packed = F.linear(F.layer_norm(x, (width,), *norm1), *qkv)
        parts = packed.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(*parts, is_causal=True)
        y = x + F.linear(attended.transpose(1, 2).reshape(batch, length, width), *mix)
        return F.mse_loss(
            y + F.linear(F.gelu(F.linear(F.layer_norm(y, (width,), *norm2), *up)), *down), target
        )

    return loss


def pytorch_pass(parameters, model):
    """Wall seconds, CPU seconds, parameters, loss and gradient norm, as the engine's side prints them."""
    for parameter in parameters:
        parameter.grad = None
    wall, cpu = time.perf_counter(), time.process_time()
    loss = model()
    loss.backward()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    norm = math.sqrt(sum(parameter.grad.square().sum().item() for parameter in parameters))
    return wall, cpu, sum(parameter.numel() for parameter in parameters), loss.item(), norm


def engine_pass(engine, name):
    print(name, file=engine.stdin, flush=True)
    return tuple(map(float, engine.stdout.readline().split()))


def compare(engine, make_model, turns, clock):
    """The parameter count, and the median seconds of the engine and of PyTorch."""
    parameters = []
    model = make_model(parameters)
    ours, theirs = [], []
    for _ in range(turns):
        # The first pass of a turn only warms the caches.
        ours += [engine_pass(engine, make_model.__name__) for _ in range(1 + PASSES_PER_TURN)][1:]
        time.sleep(PAUSE_SECONDS)
        theirs += [pytorch_pass(parameters, model) for _ in range(1 + PASSES_PER_TURN)][1:]
        time.sleep(PAUSE_SECONDS)
    if not all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(ours[-1][2:], theirs[-1][2:], strict=True)):
        sys.exit(f"{make_model.__name__}: the engine computed {ours[-1][2:]}, PyTorch {theirs[-1][2:]}")
    return theirs[-1][2], *(statistics.median(row[clock] for row in rows) for rows in (ours, theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use it with --threads 1")
    args = parser.parse_args()

    passes = args.turns * PASSES_PER_TURN
    print(f"float64 forward plus backward, PyTorch {torch.__version__}, median of {passes}")
    print(f"{'model':12}{'parameters':>11}{'threads':>9}{'engine':>11}{'PyTorch':>11}{'ratio':>7}  target")
    for threads in args.threads:
        torch.set_num_threads(threads)
        env = {**os.environ, "OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
        program = BUILD_DIR / "bin" / "engine_models"
        with subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        ) as engine:
            for make_model in (mlp, cnn, transformer):
                count, ours, theirs = compare(engine, make_model, args.turns, int(args.cpu_time))
                print(
                    f"{make_model.__name__:12}{count:11,}{threads:9}{ours * 1e3:8.1f} ms"
                    f"{theirs * 1e3:8.1f} ms{ours / theirs:7.2f}  "
                    f"at most {TARGET}: {'met' if ours <= TARGET * theirs else 'MISSED'}"
                )


if __name__ == "__main__":
    main()
