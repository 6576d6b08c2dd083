"""What users install: the wheel, the git URL, and the rules that keep the package in shape."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from baton import __version__
from baton.common.release import PACKAGE, source_digest
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server, wait_for

ROOT = Path(__file__).parents[2]
FOLDERS = ("common", "decode", "deploy", "kernels", "prefill", "router")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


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
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message=snapshot"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """The one that `pip install git+URL` builds and installs, so that both ways in share one compilation."""
    folder = tmp_path_factory.mktemp("wheel")
    command = (sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, f"git+{source.as_uri()}")
    run(*command, cwd=folder, CXXFLAGS="-O0")  # every other test runs the optimised build
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", folder, source)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


def install(requirement, folder, **variables):
    """A new environment that borrows this one's dependencies, but not the hook that finds the editable copy."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = (*OFFLINE, "--ignore-installed", "--no-compile")
    run(folder / "bin/python", "-m", "pip", "install", *flags, requirement, cwd=folder, **variables)
    return folder


@pytest.mark.slow
def test_the_wheel_and_the_sdist_hold_every_file_that_they_need(source, wheel, sdist):
    # Read by an operator, and never by the running package.
    left_out = re.compile(r"deploy/\w+/.*(Dockerfile|\.ya?ml|\.json)$")
    files = run("git", "ls-files", *FOLDERS, cwd=source).splitlines()
    expected = {
        f"baton/{name}" for name in ["__init__.py", "__init__.pyi", "py.typed", *files] if not left_out.match(name)
    }
    assert "baton/deploy/command/cli.py" in expected
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    names.remove("baton/kernels/cpu/_native.abi3.so")
    assert {name for name in names if not left_out.match(name.removeprefix("baton/"))} == expected
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    compiled = [name for name in files if name.startswith("kernels/cpu/src/")]
    assert {"setup.py", *compiled, *(f"src/{name}" for name in expected)} <= names


def test_a_checkout_named_baton_in_the_working_directory_does_not_hide_the_install(source, tmp_path):
    (tmp_path / "baton").symlink_to(source)
    where = "import baton.common.errors as a, baton.kernels.cpu.cores as b; print(a.__file__, b.__file__)"
    found = run(sys.executable, "-c", where, cwd=tmp_path).split()
    assert [Path(path).resolve() for path in found] == [ROOT / "common/errors.py", ROOT / "kernels/cpu/cores.py"]


def serve_from(folder, model):
    """Has the environment's own `baton` answer. Returns its log, its kernels and the extensions that its stages map."""
    flags = ("--device=cpu", "--prefill-pp=1", "--local-prefill-tokens=0", "--max-total-tokens=1024")
    with Server(model, *flags, command=(folder / "bin/baton", "serve"), env={"PYTHONPATH": ""}, cwd=folder) as server:
        assert server.complete(random_prompt(20), max_tokens=4)["usage"]["completion_tokens"] == 4
        assert server.http.get("/").status_code == 200
        pipelines = server.assert_clean()["pipelines"]
        stages = [psutil.Process(stage["pid"]) for pipeline in pipelines for stage in pipeline["stages"]]
        mapped = {Path(part.path) for stage in stages for part in stage.memory_maps() if "cpu/_native" in part.path}
        return server.log, {pipeline["kernels"] for pipeline in pipelines}, mapped


@pytest.mark.slow
def test_installed_without_a_compiler_it_serves_on_the_reference_and_says_so(sdist, tiny_model, tmp_path):
    folder = install(sdist, tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    log, kernels, mapped = serve_from(folder, tiny_model)
    assert (kernels, mapped) == ({"reference"}, set())
    assert "a C++ compiler and Python's headers" in log


@pytest.mark.slow
def test_the_wheel_of_a_git_url_serves_beside_a_checkout_on_its_own_native_kernels(source, wheel, tiny_model, tmp_path):
    """As on the hosts of a launch file, where the server starts in the home that holds the synced ~/baton."""
    folder = install(wheel, tmp_path)
    (folder / "baton").symlink_to(source)
    (extension,) = folder.glob("lib/*/site-packages/baton/kernels/cpu/_native*.so")
    _, kernels, mapped = serve_from(folder, tiny_model)
    assert (kernels, mapped) == ({"native"}, {extension.resolve()})


@pytest.mark.slow
def test_a_wheel_is_the_same_release_as_the_editable_install(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    assert source_digest(tmp_path / "baton") == source_digest(PACKAGE)
    assert wheel.name.startswith(f"baton_serve-{__version__}-")


def test_the_manifests_name_the_image_of_this_version():
    assert f"newTag: {__version__}\n" in (ROOT / "deploy/kubernetes/base/kustomization.yaml").read_text()


@pytest.mark.slow
def test_a_replacement_that_finds_other_code_is_refused_until_the_code_is_put_back(wheel, tiny_model, tmp_path):
    folder = install(wheel, tmp_path)
    (module,) = folder.glob("lib/*/site-packages/baton/common/options.py")
    flags = ("--device=cpu", "--prefill-replicas=0", "--max-total-tokens=1024")
    (folder / "baton").mkdir()
    (folder / "baton/__init__.py").write_text("raise ImportError('not even a package in the working directory wins')")
    command = (folder / "bin/baton", "serve")
    with Server(tiny_model, *flags, command=command, env={"PYTHONPATH": ""}, cwd=folder) as server:
        code = module.read_text()
        module.write_text(code + "# upgraded\n")
        server.process_of("decode-0/0").kill()
        problem = wait_for(lambda: server.pipeline("decode-0").get("problem"), "the refusal")
        assert re.search(rf"decode-0/0 on \S+ found Baton \S+ in {module.parents[1]}, but the cluster runs", problem)
        module.write_text(code)
        wait_for(lambda: server.pipeline("decode-0")["state"] == "ready", "the replacement")
        assert server.complete(random_prompt(20), max_tokens=4)["usage"]["completion_tokens"] == 4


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
    # The CUDA build of torch requires exactly this Triton, so the two pins move together.
    assert (str(pins["torch"].specifier), str(pins["triton"].specifier)) == ("==2.13.0", "==3.7.1")


@pytest.mark.parametrize(
    ("changed", "reinstalls"),
    [("kernels/cpu/src/new.h", True), ("constraints.txt", True), ("setup.py", True), ("kernels/cpu/kernels.py", False)],
)
def test_make_installs_again_only_when_the_build_has_changed(source, tmp_path, changed, reinstalls):
    clone = shutil.copytree(source, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns(".git"))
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
    """A contract whose modules the linter cannot find is kept by default."""
    breaches = {
        "kernels.interface": "baton.common.errors",
        "kernels.cpu.kernels": "ray",
        "common.errors": "baton.router.backend",
        "router.backend": "baton.deploy.config",
        "prefill.scheduler": "baton.decode.scheduler",
        "common.scheduler.pool": "time",
        "decode.scheduler": "torch",
        "router.dispatch": "asyncio",
        "router.parsing.text": "baton.router.front.body",
        "router.dispatch.prefixes": "baton.router.cluster",
        "router.front.fragments": "baton.router.dispatch.totals",
        "router.cluster": "baton.router.intake.limits",
        "deploy.cluster.sweeper": "baton.deploy.command.signals",
        "deploy.cluster.shares": "baton.deploy.cluster.failures",
        "deploy.engine.driver": "ray",
        "common.stage.model": "zmq",
        "common.speculation.lookup": "baton.common.stage.softmax",
        "common.models.config": "grpc",
        "common.models.rope": "baton.common.checkpoints.files",
        "decode.sampling.grammar": "llguidance",
    }
    circles = {"common.models.layer": "baton.common.models.config"}  # which the report spells in another way
    shutil.copytree(source / "src/baton", tmp_path / "baton", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "pyproject.toml", tmp_path)
    for module, imported in (breaches | circles).items():
        with (tmp_path / "baton" / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"\nimport {imported}\n")
    command = [sys.executable, Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    environment = {"COLUMNS": "200", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Contracts: 0 kept" in done.stdout
    for module, imported in breaches.items():
        assert f"baton.{module} -> {imported} " in done.stdout
