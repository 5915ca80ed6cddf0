"""A random correct program is silent, and with one hazard planted it gets exactly that finding."""

import random
from dataclasses import dataclass, field

import pytest

import labelled

# Each takes `h` of shape [6, 8] to another, and overwrites nothing that an earlier one saved.
LAYERS = [
    ["h = torch.tanh(h)"],
    ["h = F.gelu(h) + h"],
    ["h = h * torch.sigmoid(h)"],
    ["h = F.layer_norm(h, (8,))"],
    ["h = F.dropout(h, 0.2)"],
    ["h = h.view(6, 2, 4).transpose(1, 2).reshape(6, 8)"],
    ["h = torch.cat(h.chunk(2, 1)[::-1], 1)"],
    ["h = h + 0", "h[:, ::2] += h[:, 1::2]"],
    ["h = h + 0", "h.relu_()", "h = h + 0.1"],
    ["h = h + 0", "h.data.add_(0.1 * torch.randn(6, 8))"],
    ["h = h - h.detach().mean()"],
    ["log.append(h.mean().item())"],
    ["log.append(h.data.norm())"],
    ["log.append(float(h.detach().numpy().max()))"],
    ["h = h * (h.data > -1)"],
    ["spare = h.exp()", "spare.mul_(2)"],
    ["h = checkpoint(torch.sin, h, use_reentrant=False)"],
]
OPTIMIZERS = [
    "SGD(params, lr=0.02)",
    "Adam(params, lr=0.01)",
    "RMSprop(params, lr=0.002)",
    "AdamW(params, foreach=True)",
]
CLEARINGS = ["optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)", "layers.zero_grad()"]

# By rule, pairs of a hazard and its repair. The marked line is the guilty one.
IN_FORWARD = {
    "saved-tensor-modified": [
        (["h = h.tanh()", "h *= {c} #"], ["h = h.tanh()", "h = h * {c}"]),
        (
            ["g = h + 0", "h = g[:, :4].sin().repeat(1, 2)", "g[:, 4:] = {c} #"],
            ["g = h + 0", "g[:, 4:] = {c}", "h = g.sin()"],
        ),
    ],
    "saved-tensor-corrupted": [
        (
            ["g = h + 0", "h = g[:3].sin().repeat(2, 1)", "g.data[2] = {c} #"],
            ["g = h + 0", "h = g[:3].sin().repeat(2, 1)", "g.data[3] = {c}"],
        ),
        (
            ["a = np.ones(8, 'float32')", "h = h * torch.from_numpy(a)", "a[1] = {c} #"],
            ["a = np.ones(8, 'float32')", "h = h * torch.tensor(a)", "a[1] = {c}"],
        ),
    ],
    "untracked-write": [
        (["h = h + 0", "h.data.mul_({c}) #"], ["h = h + 0", "h.mul_({c})"]),
        (["h = h + 0", "h.data = h.data.sin() #"], ["h = h + 0", "h = h.sin()"]),
    ],
    "leaf-mutation": [(["layers[0].bias[:2] *= {c} #"], ["layers[0].bias.detach()[:2] *= 0.9"])],
    "view-mutation": [
        (
            ["a, b = (h + 0).chunk(2, 1)", "a += {c} #", "h = torch.cat([a, b], 1)"],
            ["a, b = (h + 0).chunk(2, 1)", "a = a + {c}", "h = torch.cat([a, b], 1)"],
        )
    ],
    "overlapping-write": [
        (["h = h + 0", "h[:, {k}:] = h[:, :-{k}] #"], ["h = h + 0", "h[:, {k}:] = h[:, :-{k}].clone()"]),
    ],
    "unsafe-resize": [
        (
            ["m = torch.rand(4, 4)[:, :2]", "m.resize_(8) #", "h = h + m"],
            ["m = torch.rand(4, 4)[:2]", "m.resize_(8)", "h = h + m"],
        ),
    ],
    "graph-break": [
        (["h = h + {c} * h.data.sin() #"], ["h = h + {c} * h.sin()"]),
        (["h = h * (1 + h.square().mean().item()) #"], ["h = h * (1 + h.square().mean())"]),
        (["h = h.detach() #"], ["h = h.clone()"]),
    ],
    "non-finite-gradient": [(["h = h + (0 * h).sqrt() #"], ["h = h + (0 * h + 1).sqrt()"])],
    "gradient-mismatch": [(["h = Scale.apply(h, {c}, 1.01)"], ["h = Scale.apply(h, {c}, 1)"])],
    "freed-graph": [
        (
            ["h = h + carried #", "carried = 0.1 * h.tanh()"],
            ["h = h + carried", "carried = 0.1 * h.tanh().detach()"],
        )
    ],
    "retained-graph": [(["log.append(h.square().mean()) #"], ["log.append(h.square().mean().detach())"])],
    "batched-index": [
        (
            ["h = h + torch.vmap(lambda r: r[:, {k}])(h)[:, None] #"],
            ["h = h + torch.vmap(lambda r: r[{k}])(h)[:, None]"],
        )
    ],
}
RULES = [*IN_FORWARD, "stale-gradient", "missing-gradient"]

PROGRAM = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, error):
        ctx.slope = factor * error
        return x * factor

    @staticmethod
    def backward(ctx, grad):{backward_label}
        return grad * ctx.slope, None, None

torch.manual_seed({seed})
layers = nn.ModuleList(nn.Linear(8, 8) for _ in range({depth}))
params = list(layers.parameters())
{setup}
optimizer = torch.optim.{optimizer}
log, carried = [], 0
for step in range(8):
    h = torch.randn(6, 8)
{body}
"""


@dataclass
class Draft:
    blocks: list[list[str]]  # of the forward pass
    ending: list[str]
    fields: dict = field(default_factory=dict)

    def text(self, rule):
        lines = [line for block in self.blocks for line in block] + self.ending
        body = "\n".join("    " + line.replace(" #", f"  # expect: {rule}") for line in lines)
        return PROGRAM.format(**{"body": body, "setup": "", "backward_label": "", **self.fields})


def program(rule, seed, planted):
    draw = random.Random(f"{rule} {seed}")
    depth = draw.randint(2, 3)
    blocks = [["h = layers[0](h)"]]
    for layer in range(1, depth):
        blocks += [*draw.sample(LAYERS, draw.randint(1, 3)), [f"h = layers[{layer}](h)"]]
    ending = [
        "loss = F.mse_loss(h, torch.randn(6, 8))",
        draw.choice(CLEARINGS),
        "loss.backward()",
        "optimizer.step()",
    ]
    draft = Draft(blocks, ending, {"seed": seed, "depth": depth, "optimizer": draw.choice(OPTIMIZERS)})

    if rule == "stale-gradient" and planted:
        ending[1:] = draw.choice([[ending[2], ending[3] + " #"], [ending[2], ending[1] + " #", ending[3]]])
    elif rule == "missing-gradient":
        label = "  # expect: missing-gradient" if planted else "\nparams.append(gain)"
        draft.fields["setup"] = "gain = torch.ones(8, requires_grad=True)" + label
        ending[1] = CLEARINGS[0]  # the layers alone would leave the gain's gradient stale
        blocks.insert(draw.randrange(1, len(blocks)), ["h = h * gain"])
    elif rule in IN_FORWARD:
        numbers = {"c": round(draw.uniform(1.3, 2), 2), "k": draw.randint(1, 3)}
        lines = draw.choice(IN_FORWARD[rule])[0 if planted else 1]
        blocks.insert(draw.randrange(1, len(blocks)), [line.format(**numbers) for line in lines])
        if rule == "gradient-mismatch" and planted:
            draft.fields["backward_label"] = "  # expect: gradient-mismatch"
    return labelled.parse(f"{rule}.{seed}.{'planted' if planted else 'correct'}", draft.text(rule))


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.slow)], ids=["quick", "many"]
)
def test_a_planted_hazard_is_the_only_finding(seeds, gradsan_bin, tmp_path):
    cases = [program(rule, seed, planted) for rule in RULES for seed in seeds for planted in (False, True)]
    assert all(len(case.bugs) == case.name.endswith("planted") for case in cases)
    traces = labelled.record_all(gradsan_bin, cases, tmp_path)
    faults = {
        case.name: labelled.fault(case, *labelled.analyze(gradsan_bin, traces[case.name])) for case in cases
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}
