"""The gradient check on PyTorch's fused ops."""


def test_correct_float32_passes_are_verified(root, cli):
    result = cli.json("run", "--strict", "--no-probe", root / "tests" / "ops" / "fused_ops_program.py")
    coverage = result.report["coverage"]
    assert (result.findings, coverage["unchecked"], result.status) == ([], [], 0)
    assert coverage["checked_passes"] == coverage["backward_passes"] == 15
