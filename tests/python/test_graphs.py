"""Pictures of real programs: how small they stay, and what they show."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[1] / "programs"
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

# What a reader needs to see to know the model.
LANDMARKS = {
    "cnn": ["Conv2d", "BatchNorm2d", "conv2"],
    "gan": ["generator", "discriminator", "gradient stops"],
    "gnn": ["GraphConvolution", "GraphAttention"],
    "gpt": ["× 2 layers", "Embedding", "blocks.0.qkv", "LayerNorm"],
    "lstm": ["Embedding", "LSTM", "decoder"],
    "mlp": ["Linear", "Dropout", "weight[32, 10]"],
    "pinn": ["autograd.grad", "Tanh"],
    "transformer": ["TransformerEncoderLayer", "TransformerDecoderLayer", "MultiheadAttention"],
    "convnext": ["CNBlock"],
    "hf_gpt2": ["× 2 layers", "GPT2Attention", "GPT2MLP"],
    "hf_llama": ["× 2 layers", "LlamaAttention", "q_proj", "LlamaMLP"],
    "hf_mixtral": ["× 2 layers", "MixtralSparseMoeBlock"],
    "lightning_fit": ["Linear"],
    "resnet18": ["BasicBlock", "downsample", "layer4"],
    "vit": ["× 2 layers", "EncoderBlock", "class_token"],
}

UNROLLED = """\
import torch

cell, head = torch.nn.LSTMCell(3, 4), torch.nn.Linear(4, 1)
x, state = torch.randn(1000, 2, 3), None
for t in range(1000):
    state = cell(x[t], state)
head(state[0]).sum().backward()
"""


def count_nodes(dot):
    """As Graphviz counts them."""
    laid_out = subprocess.run(
        ["dot", "-Tjson0"], input=dot, capture_output=True, encoding="utf-8", check=True
    )
    assert laid_out.stderr == ""
    graph = json.loads(laid_out.stdout)
    return len(graph["objects"]) - graph["_subgraph_cnt"]


def check_model(cli, tmp_path, program, **options):
    trace = cli.record(tmp_path / "t.gradtrace", program, cwd=tmp_path, **options)
    dot = cli("graph", "--no-check", trace).stdout
    assert 5 <= count_nodes(dot) <= 80
    assert [word for word in LANDMARKS.get(program.stem, []) if word not in dot] == []
    assert cli("graph", "--no-check", trace).stdout == dot


@needs_dot
@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("*.py")), ids=lambda path: path.stem)
def test_a_model_is_small_and_recognisable(cli, tmp_path, program):
    check_model(cli, tmp_path, program)


@needs_dot
@pytest.mark.slow
@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("third_party/*.py")), ids=lambda path: path.stem)
def test_a_library_model_is_small_and_recognisable(cli, tmp_path, program, third_party_python):
    check_model(cli, tmp_path, program, python=third_party_python)


@needs_dot
def test_a_thousand_steps_are_drawn_once(cli, tmp_path):
    (tmp_path / "unrolled.py").write_text(UNROLLED)
    trace = cli.record(tmp_path / "t.gradtrace", "unrolled.py", cwd=tmp_path)
    dot = cli("graph", "--no-check", trace).stdout
    assert count_nodes(dot) <= 12
    assert "× 1,000 steps" in dot
    assert "LSTMCell" in dot
    for ending, start in [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")]:
        cli("graph", "--no-check", trace, "-o", tmp_path / f"graph.{ending}")
        assert (tmp_path / f"graph.{ending}").read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("sample", "box", "others"),
    [
        ("data_write", "round_", ["result saved by sigmoid", '"write path"', '"saved path"']),
        ("numpy_call", "✂", ['"cut path"', "gradient stops"]),
        ("wrong_backward", "ƒ Swish", ["affected by error 1"]),
        ("masked_assign", "raised", ["no backward pass", '"write']),
    ],
)
def test_the_bug_is_marked(cli, root, tmp_path, sample, box, others):
    trace = cli.record(tmp_path / "t.gradtrace", root / "samples" / "python" / f"{sample}.py")
    dot = cli("graph", trace).stdout
    (guilty,) = re.findall(r'^n\d+ \[class="\w+ guilty".*', dot, re.MULTILINE)
    (finding,) = cli.json("check", trace).findings
    assert f"error 1: {finding[0]}" in guilty
    assert f"{sample}.py:{finding[1]}" in guilty
    assert box in guilty
    assert [word for word in others if word not in dot] == []
