"""Reports and graphs in a real Jupyter kernel."""

import os
import shutil
import sys

import pytest

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")


@pytest.fixture(scope="module")
def run_cell(root, gradsan_bin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(
        cwd=folder, env={**os.environ, "PYTHONPATH": str(root / "python"), "IPYTHONDIR": str(folder)}
    )
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run(source):
        messages = []
        reply = client.execute_interactive(source, output_hook=messages.append, timeout=300)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        contents = [message["content"] for message in messages]
        return [
            content.get("data") or content["text"] for content in contents if {"data", "text"} & set(content)
        ]

    run("import gradsan, torch\nw = torch.ones(3, requires_grad=True)")
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_report_shows_itself_with_the_source_of_an_earlier_cell(run_cell):
    run_cell("def spoil(y):\n    y.data.mul_(2)  # <b>bold</b> & more\n    return y")
    (shown,) = run_cell("with gradsan.watch() as report:\n    spoil(w.sigmoid()).sum().backward()")
    assert "saved-tensor-corrupted" in shown["text/plain"]
    assert "y.data.mul_(2)  # <b>bold</b> & more" in shown["text/plain"]
    assert "&lt;b&gt;bold&lt;/b&gt; &amp; more" in shown["text/html"] and "<b>" not in shown["text/html"]
    assert run_cell("report") == [shown]


def test_a_probe_prints_nothing_into_the_cell(run_cell):
    printed, shown = run_cell(
        "with gradsan.watch():\n"
        "    size = w.norm().item()\n"
        "    print('once', flush=True)\n"
        "    (w * size).sum().backward()"
    )
    assert printed == "once\n"
    assert "graph-break" in shown["text/plain"] and "size = w.norm().item()" in shown["text/plain"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_graph_draws_itself(run_cell):
    (shown,) = run_cell("gradsan.check(torch.sigmoid, w).graph()")
    assert "<svg" in shown["image/svg+xml"] and "sigmoid" in shown["image/svg+xml"].lower()


def test_without_graphviz_a_graph_says_what_to_install(run_cell):
    (shown,) = run_cell(
        "import os\nos.environ['PATH'] = os.getcwd()\ngradsan.check(torch.sigmoid, w).graph()"
    )
    assert "graphviz" in shown["text/plain"].lower()
