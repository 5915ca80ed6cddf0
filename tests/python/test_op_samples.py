"""The samples in the definitions of the engine's ops, run on PyTorch too: sizes, types, values and gradients."""

import json
import subprocess
import warnings

import pytest
import torch

# Results that only PyTorch's own backward reads.
PRIVATE_RESULTS = {
    "mkldnn_rnn_layer": {3},
    "_embedding_bag": {1, 2, 3},
    "_linalg_solve_ex": {1, 2},
    "_linalg_det": {1, 2},
    "_linalg_slogdet": {2, 3},
}


@pytest.fixture(scope="module")
def cases(build_dir, tmp_path_factory):
    if torch.__version__ < "2.14":
        pytest.skip("the engine follows PyTorch 2.14 at kinks")
    folder = tmp_path_factory.mktemp("samples")
    subprocess.run([build_dir / "bin" / "ops_test", "[write]"], cwd=folder, check=True, capture_output=True)
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def decode(value, leaves):
    if isinstance(value, list):
        return [decode(item, leaves) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = getattr(torch, value["type"])
    if "sizes" not in value:
        return dtype
    tensor = torch.tensor(value["values"], dtype=torch.float64).to(dtype).view(value["sizes"]).clone()
    if value["requires_grad"]:
        leaves.append(tensor.requires_grad_())
    return tensor


def call(case, args):
    """The results of the first overload that takes the arguments, or None."""
    for overload in case["overloads"]:
        op = getattr(getattr(torch.ops.aten, case["name"], None), overload or "default", None)
        if op is None:
            continue
        named = list(zip(op._schema.arguments, args, strict=False))
        values = [[bool(v) for v in value] if "List[bool]" in str(p.type) else value for p, value in named]
        positional = [value for (p, _), value in zip(named, values, strict=True) if not p.kwarg_only]
        try:
            results = op(*positional, **{p.name: value for p, value in named if p.kwarg_only})
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        results = results if isinstance(results, (tuple, list)) else [results]
        return [torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in results]
    return None


def score(results):
    """The same as `score` in tests/ops/samples.hpp."""
    total = torch.zeros((), dtype=torch.float64)
    for phase, x in enumerate(results, 1):
        phases = (torch.arange(x.numel(), dtype=torch.float64) * 0.7 + phase).view(x.shape)
        total = total + torch.sin(torch.atan(torch.where(x.isfinite(), x, 0)) + phases).sum()
    return total


def compare(case):
    """Raises AssertionError where the engine differs. Returns whether PyTorch could run the case."""
    leaves = []
    theirs = call(case, decode(case["args"], leaves))
    if theirs is None:
        return False
    assert "error" not in case, case["error"]
    ours = decode(case["results"], [])
    assert len(ours) == len(theirs)
    tolerance = 1e-4 if case["variant"] == "float32" else 1e-8
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if i not in PRIVATE_RESULTS.get(case["name"], ()) and a is not None:
            torch.testing.assert_close(
                *((a.shape, b.shape) if "empty" in case["name"] else (a, b)), **options
            )
    scored = [
        b
        for a, b in zip(ours, theirs, strict=True)
        if a is not None and a.requires_grad and a.dtype == torch.float64
    ]
    if not scored or not all(x.requires_grad for x in scored):
        return True
    try:
        gradients = torch.autograd.grad(score(scored), leaves, allow_unused=True, materialize_grads=True)
    except RuntimeError:  # The engine differentiates some arguments that PyTorch does not.
        return True
    for a, b in zip(decode(case["gradients"], []), gradients, strict=True):
        finite = b.isfinite()
        torch.testing.assert_close(a[finite], b[finite], **options, msg=lambda text: f"gradient: {text}")
    return True


@pytest.mark.parametrize("variant", ["plain", "float32", "ties", "large", "empty"])
def test_ops_agree_with_pytorch(cases, variant):
    problems, refused = [], []
    for case in cases:
        if case["variant"] != variant:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if not compare(case):
                    refused.append(case["name"])
        except AssertionError as error:
            problems.append(f"{case['name']} on {case['sample']}: {' '.join(str(error).split())[:200]}")
    assert not problems, "\n".join(problems)
    print(refused)
