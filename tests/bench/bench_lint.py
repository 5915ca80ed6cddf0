"""Times `gradsan lint` beside a bare simdjson pass over the same file, and shows how it grows.

One trace is recorded from PyTorch. The others are written here, in the recorder's form, at one and ten
million events (or the counts given as arguments): a long run, one deep graph, and many views of one storage.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = (
    Path(os.environ.get("GRADSAN_BUILD_DIR", Path(__file__).resolve().parents[2] / "build")).resolve() / "bin"
)
REPEATS = 3

TRAINING = """\
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(8000):
    loss = nn.functional.cross_entropy(model(torch.randn(8, 8)), torch.randint(4, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
"""

DECLARATIONS = """\
{"e":"header","version":1,"recorder":"pytorch","framework":"none","program":"p.py","cwd":"/"}
{"e":"file","id":1,"path":"p.py"}
{"e":"site","id":1,"file":1,"line":1,"text":"h = h * w"}
{"e":"site","id":2,"file":1,"line":2,"text":"log(h.data)"}
{"e":"layout","id":1,"dtype":"float32","sizes":[4],"strides":[1]}
{"e":"layout","id":2,"dtype":"float32","sizes":[4,16777216],"strides":[16777216,1]}
{"e":"layout","id":3,"dtype":"float32","sizes":[4],"strides":[16777216]}
{"e":"def","id":1,"name":"mul","overload":"Tensor","params":["self","other"]}
{"e":"def","id":2,"name":"add_","overload":"Tensor","params":["self","other","alpha"],"writes":[0]}
{"e":"def","id":3,"name":"select","overload":"int","params":["self","dim","index"],"view":true}
{"e":"optimizer","id":1,"type":"SGD","site":1,"params":[[1,1,1,0,0,3,0]]}
{"e":"node","id":1,"type":"AccumulateGrad","next":[],"leaf":[1,1,1,0,0,3,0]}
"""
WEIGHT = "[1,1,1,0,0,3,0]"


class Writer:
    """One counter gives the ids of ops, nodes, tensors and storages."""

    def __init__(self, file):
        self.file, self.events, self.id = file, 0, 10
        file.write(DECLARATIONS)

    def put(self, kind, fields):
        self.events += 1
        self.file.write(f'{{"e":"{kind}",{fields}}}\n')

    def new_id(self):
        self.id += 1
        return self.id

    def multiply(self, node, other):
        """Of the result of `node`, or the weight for node 1, and `other`. Returns the new node."""
        new, tensor = self.new_id(), WEIGHT if node == 1 else f"[{node},{node},1,0,0,1,0]"
        self.put(
            "op",
            f'"id":{new},"def":1,"site":1,"in":[{tensor},{other}],"args":[{{"t":0}},{{"t":1}}],'
            f'"out":[[{new},{new},1,0,0,0,0]],"new":[[{new},16]]',
        )
        self.put(
            "node",
            f'"id":{new},"type":"MulBackward0","next":[[{node},0],[{int(other == WEIGHT)},0]],"op":{new},'
            f'"out":[{new}],"saved":[{{"name":"other","t":{other}}},{{"name":"self","t":{tensor}}}]',
        )
        return new

    def add_in_place(self, tensor):
        self.put(
            "op",
            f'"id":{self.new_id()},"def":2,"site":1,"in":[{tensor}],"args":[{{"t":0}},0.5,1],'
            f'"out":[{tensor}],"no_grad":true',
        )

    def cut(self, source, geometry):
        new = self.new_id()
        self.put("cut", f'"id":{new},"how":"data","site":2,"from":{source},"to":[{new},{geometry},0,0,0]')
        return f"[{new},{geometry},0,0,0]"

    def finish_step(self, nodes, changed=""):
        number, root = self.new_id(), nodes[-1]
        self.put(
            "backward", f'"id":{number},"site":1,"roots":[[{root},{root},1,0,0,1,0]],"nodes":[[{root},0]]'
        )
        for node in reversed(nodes):
            self.put("run", f'"node":{node}{changed}')
        self.put("backward_end", f'"pass":{number},"grads":[[1,{number}]]')
        self.put("step", f'"optimizer":1,"site":1,"grads":[[1,{number}]]')
        self.add_in_place(WEIGHT)
        self.put("step_end", '"optimizer":1')
        self.put("set_grad", '"site":1,"tensors":[1]')
        for start in range(0, len(nodes), 1000):
            dead = nodes[start : start + 1000]
            self.put("dead", f'"nodes":{dead},"storages":{[*dead, number]}')


def deep_graph(out, events):
    nodes = [1]
    for depth in range(events * 10 // 31):
        nodes.append(out.multiply(nodes[-1], WEIGHT))
        if depth % 10 == 0:
            out.cut(f"[{nodes[-1]},{nodes[-1]},1,0,0,1,0]", f"{nodes[-1]},1,0")
    out.finish_step(nodes[1:])


def long_run(out, events):
    while out.events < events:
        deep_graph(out, 100)


def many_views(out, events):
    """Each column of one buffer is written through `.data`, and then saved."""
    nodes = [1]
    for column in range(events // 6):
        view = f"[{out.new_id()},2,3,{column},0,0,2]"
        out.put(
            "op",
            f'"id":{out.id},"def":3,"site":1,"in":[[2,2,2,0,0,0,0]],"args":[{{"t":0}},1,{column}],"out":[{view}]',
        )
        out.add_in_place(out.cut(view, f"2,3,{column}"))
        nodes.append(out.multiply(nodes[-1], view))
    out.finish_step(nodes[1:], ',"changed":[[0,0,-1]]')


def measure(*command):
    """The least CPU seconds of a few runs, and the peak memory in MiB."""
    runs = []
    for _ in range(REPEATS):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 0, command
        runs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return min(runs)


def compare(title, trace):
    events = int(subprocess.run([BIN / "simdjson_pass", trace], capture_output=True, check=True).stdout)
    bare, _ = measure(BIN / "simdjson_pass", trace)
    seconds, memory = measure(BIN / "gradsan", "lint", trace)
    print(
        f"{title:12}{events:>11,}{seconds:9.2f}{bare:10.2f}{seconds / bare:7.2f}"
        f"{seconds / events * 1e9:10.0f}{memory:7.0f}",
        flush=True,
    )


def main(sizes):
    print("CPU seconds. Targets: a ratio of at most 3, and equal ns/event at each size.")
    print(f"{'trace':12}{'events':>11}{'lint':>9}{'simdjson':>10}{'ratio':>7}{'ns/event':>10}{'MiB':>7}")
    with tempfile.TemporaryDirectory() as folder:
        trace, program = Path(folder, "t.gradtrace"), Path(folder, "train.py")
        program.write_text(TRAINING)
        subprocess.run(
            [
                BIN / "gradsan",
                "record",
                "--python",
                sys.executable,
                "--steps",
                "all",
                "-q",
                "-o",
                trace,
                program,
            ],
            check=True,
        )
        compare("recorded", trace)
        trace.with_suffix(".gradtrace.values").unlink(missing_ok=True)
        for write in (long_run, deep_graph, many_views):
            for events in sizes:
                with trace.open("w") as file:
                    out = Writer(file)
                    write(out, events)
                    out.put("end", '"exit_code":0')
                compare(write.__name__.replace("_", " "), trace)


if __name__ == "__main__":
    main([int(float(size)) for size in sys.argv[1:]] or [1_000_000, 10_000_000])
