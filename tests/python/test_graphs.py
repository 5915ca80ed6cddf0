"""Pictures of real programs: how small they stay, and what they show."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import labelled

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

BUGS = [
    ("data_write", "round_", ["result saved by sigmoid", '"write path"', '"saved path"']),
    ("numpy_call", "✂", ['"cut path"', "gradient stops"]),
    ("wrong_backward", "ƒ Swish", ["affected by error 1"]),
    ("masked_assign", "raised", ["no backward pass", '"write']),
]
MODELS = sorted(PROGRAMS.glob("*.py"))


@pytest.fixture(scope="module")
def traces(gradsan_bin, root, tmp_path_factory):
    samples = [root / "samples" / "python" / f"{name}.py" for name, _, _ in BUGS]
    paths = [*MODELS, PROGRAMS / "graph" / "unrolled.py", *samples]
    cases = [labelled.parse(path.stem, path.read_text(encoding="utf-8")) for path in paths]
    return labelled.record_all(gradsan_bin, cases, tmp_path_factory.mktemp("graphs"))


def count_nodes(dot):
    """As Graphviz counts them."""
    laid_out = subprocess.run(
        ["dot", "-Tjson0"], input=dot, capture_output=True, encoding="utf-8", check=True
    )
    assert laid_out.stderr == ""
    graph = json.loads(laid_out.stdout)
    return len(graph["objects"]) - graph["_subgraph_cnt"]


def check_model(cli, trace, program):
    dot = cli("graph", "--no-check", trace).stdout
    assert 5 <= count_nodes(dot) <= 80
    assert [word for word in LANDMARKS.get(program.stem, []) if word not in dot] == []
    assert cli("graph", "--no-check", trace).stdout == dot


@needs_dot
@pytest.mark.parametrize("program", MODELS, ids=lambda path: path.stem)
def test_a_model_is_small_and_recognisable(cli, traces, program):
    check_model(cli, traces[program.stem], program)


@needs_dot
@pytest.mark.slow
@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("third_party/*.py")), ids=lambda path: path.stem)
def test_a_library_model_is_small_and_recognisable(cli, tmp_path, program, third_party_python):
    trace = cli.record(tmp_path / "t.gradtrace", program, cwd=tmp_path, python=third_party_python)
    check_model(cli, trace, program)


@needs_dot
def test_a_thousand_steps_are_drawn_once(cli, traces, tmp_path):
    trace = traces["unrolled"]
    dot = cli("graph", "--no-check", trace).stdout
    assert count_nodes(dot) <= 12
    assert "× 1,000 steps" in dot
    assert "LSTMCell" in dot
    for ending, start in [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")]:
        cli("graph", "--no-check", trace, "-o", tmp_path / f"graph.{ending}")
        assert (tmp_path / f"graph.{ending}").read_bytes().startswith(start)


@pytest.mark.parametrize(("sample", "box", "others"), BUGS, ids=[bug[0] for bug in BUGS])
def test_the_bug_is_marked(cli, traces, sample, box, others):
    trace = traces[sample]
    dot = cli("graph", trace).stdout
    (guilty,) = re.findall(r'^n\d+ \[class="\w+ guilty".*', dot, re.MULTILINE)
    (finding,) = cli.json("check", trace).findings
    assert f"error 1: {finding[0]}" in guilty
    assert f"program.py:{finding[1]}" in guilty
    assert box in guilty
    assert [word for word in others if word not in dot] == []
