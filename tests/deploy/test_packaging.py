"""What users install: the wheel, the git URL, and the rules that keep the package in shape."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
FOLDERS = ("common", "decode", "deploy", "kernels", "prefill", "router")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, with no build products."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message=snapshot"]):
        run(*git, *step, cwd=folder)
    return folder


def build_wheel(source, folder, **variables):
    """By way of the sdist, so that what the sdist lacks shows too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, **variables)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def plain_wheel(source, tmp_path_factory):
    return build_wheel(source, tmp_path_factory.mktemp("plain"), CC="no-such-compiler", CXX="no-such-compiler")


def install(requirement, folder):
    """A new environment that borrows this one's dependencies, but not the hook that finds the editable copy."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(folder / "bin/python", "-m", "pip", "install", *flags, requirement, cwd=folder)
    return folder


def test_the_wheel_holds_every_module_and_data_file(source, plain_wheel):
    # Read by a compiler or by an operator, and never by the running package.
    left_out = re.compile(r"kernels/cpu/src/|deploy/\w+/.*(Dockerfile|\.ya?ml|\.json)$")
    files = run("git", "ls-files", *FOLDERS, cwd=source).splitlines()
    expected = {f"baton/{name}" for name in files if not left_out.match(name)}
    assert "baton/deploy/cli.py" in expected
    with zipfile.ZipFile(plain_wheel) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert {name for name in names if not left_out.match(name.removeprefix("baton/"))} == expected


def test_without_a_compiler_the_install_works_on_the_reference_kernels(plain_wheel, tmp_path):
    folder = install(plain_wheel, tmp_path)
    assert not list(folder.rglob("*.so"))
    assert run(folder / "bin/baton", "--version", cwd=folder) == f"baton {PROJECT['project']['version']}\n"


def test_the_constraints_cover_every_dependency():
    lines = [line.partition("#")[0].strip() for line in (ROOT / "constraints.txt").read_text().splitlines()]
    pins = {canonicalize_name(pin.name): pin for pin in map(Requirement, filter(None, lines))}
    assert not [pin for pin in pins.values() if pin.url or "+" in str(pin.specifier)]
    project = PROJECT["project"]
    wanted = [
        *project["dependencies"],
        *(line for extra in project["optional-dependencies"].values() for line in extra),
    ]
    assert {canonicalize_name(Requirement(line).name) for line in wanted} - pins.keys() == set()
    # An exact pin would make the install fail wherever torch is the CUDA build, which requires this version.
    assert (str(pins["torch"].specifier), "3.7.1" in pins["triton"].specifier) == ("==2.13.0", True)


@pytest.mark.parametrize(
    ("changed", "reinstalls"),
    [("kernels/cpu/src/new.h", True), ("constraints.txt", True), ("setup.py", True), ("kernels/cpu/kernels.py", False)],
)
def test_make_installs_again_only_when_the_build_has_changed(source, tmp_path, changed, reinstalls):
    clone = shutil.copytree(source, tmp_path / "clone", ignore=shutil.ignore_patterns(".git"))
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / ".venv/bin/pip").touch()
    stamp = clone / ".venv/.installed"
    stamp.touch()
    (clone / changed).touch()
    os.utime(clone / changed, (stamp.stat().st_mtime + 10,) * 2)
    commands = run("make", "--dry-run", "serve", "ARGS=--port 0", cwd=clone, MAKEFLAGS="")
    assert ("pip install" in commands) == reinstalls
    assert "baton serve --port 0" in commands


def test_the_import_rules_see_every_part_that_they_name(source, tmp_path):
    """A contract whose modules the linter cannot find is kept by default, and `baton` is a namespace package."""
    breaches = {
        "kernels.interface": "baton.common.errors",
        "kernels.cpu.kernels": "ray",
        "common.errors": "baton.router.backend",
        "router.backend": "baton.deploy.config",
        "prefill.scheduler": "baton.decode.scheduler",
        "common.scheduler.pool": "time",
        "decode.scheduler": "torch",
        "router.dispatch": "asyncio",
        "common.stage.model": "zmq",
        "common.models.config": "grpc",
    }
    for folder in FOLDERS:
        shutil.copytree(source / folder, tmp_path / "baton" / folder)
    shutil.copy(source / "pyproject.toml", tmp_path)
    for module, imported in breaches.items():
        with (tmp_path / "baton" / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"\nimport {imported}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, env={"COLUMNS": "200"}, capture_output=True, text=True)
    assert "Contracts: 0 kept" in done.stdout
    for module, imported in breaches.items():
        assert f"baton.{module} -> {imported} " in done.stdout
