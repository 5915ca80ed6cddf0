"""A separate CMake project uses the engine, installed or fetched, without the command's dependencies."""

import subprocess

import pytest

CLI_PACKAGES = ["simdjson", "Boost", "fmt", "spdlog", "nlohmann_json", "tomlplusplus", "ZLIB"]


def cmake(*args):
    done = subprocess.run(["cmake", *map(str, args)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def configure(root, folder, *settings):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in CLI_PACKAGES]
    cmake("-S", root / "tests/engine/consumer", "-B", folder, *hidden, *settings)


def build_and_run(folder):
    cmake("--build", folder, "--parallel", 2)
    right, wrong = (
        subprocess.run([folder / "gradients", name], capture_output=True, text=True, check=False)
        for name in ("right", "wrong")
    )
    assert right.returncode == 0, right.stdout
    assert wrong.returncode != 0
    assert "The whole gradient is 0.5 times the right one" in " ".join(wrong.stdout.split())


def test_find_package_works_after_the_prefix_has_moved(root, build_dir, tmp_path):
    cmake("--install", build_dir, "--component", "engine", "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved here")
    assert [path.name for path in (prefix / "include").iterdir()] == ["gradsan"]
    configure(root, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    build_and_run(tmp_path / "build")


def test_fetch_content_adds_only_the_engine(root, tmp_path):
    configure(root, tmp_path, f"-DGRADSAN_SOURCE={root}")
    parts = {path.name for path in (tmp_path / "_deps/gradsan-build").iterdir() if path.is_dir()}
    assert parts - {"CMakeFiles"} == {"engine"}


@pytest.mark.slow
def test_fetch_content_builds(root, tmp_path):
    configure(root, tmp_path, f"-DGRADSAN_SOURCE={root}")
    build_and_run(tmp_path)
