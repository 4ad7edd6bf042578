import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml

from tests.support.commands import environment
from tests.support.needs import ROOT, module, program

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / folder for folder in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
SIDE_BY_SIDE = """
import gateway, tool_registry, callgate, callgate_gateway.app, callgate_registry.catalog
print(gateway.OWNER, tool_registry.OWNER, callgate.__file__, callgate_gateway.__file__, callgate_registry.__file__)
"""


def run(*command, **options):
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def normalised(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_declared_and_every_dependency_is_imported():
    required = set(map(normalised, PROJECT["project"]["dependencies"]))
    extras = PROJECT["project"]["optional-dependencies"]
    optional = {normalised(each) for name, listed in extras.items() if name != "dev" for each in listed}
    providers, used, undeclared = packages_distributions(), set(), []
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for name in set(imports_of(path)) - sys.stdlib_module_names - {package.name for package in PACKAGES}:
            declared = set(map(normalised, providers.get(name, ()))) & (required | optional)
            used |= declared
            undeclared += [] if declared else [f"{path.name} imports {name}"]

    assert undeclared == []
    assert required - used == {"brotli", "httptools", "sniffio"}  # aiohttp, uvicorn and httpx leave them optional.


def test_every_dependency_is_pinned_for_the_image():
    pinned = {normalised(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line}
    assert set(map(normalised, PROJECT["project"]["dependencies"])) - pinned == set()


def test_what_compose_mounts_is_in_the_checkout():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values()
    mounted = [volume.partition(":")[0] for each in services for volume in each.get("volumes", ()) if volume[0] == "."]
    assert mounted and [path for path in mounted if not (ROOT / path).exists()] == []


def copy_docker_context(folder):
    """Only what .dockerignore lets through, so a build from it also shows that the image's build has all it needs."""
    folder.mkdir()
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    shutil.copy(ROOT / ".gitignore", source)
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *command, cwd=source, env=environment())
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packed", [as_wheel, as_git_url])
def test_an_install_works_beside_a_users_own_gateway_package(tmp_path, packed):
    module("hatchling")
    target, project = tmp_path / "installed", tmp_path / "project"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "-t", target, packed(copy_docker_context(tmp_path / "src")))
    for name in ("gateway", "tool_registry"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("OWNER = 'user'\n")

    assert {name for name in os.listdir(target) if not name.startswith("callgate")} == {"bin"}
    assert os.listdir(target / "bin") == ["callgate"]
    for package in PACKAGES:  # Templates, styles and the Lua script too.
        files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
        assert [path for path in files if not (target / path.relative_to(package.parent)).exists()] == []

    def python(*arguments, path):
        return run(
            sys.executable, *arguments, cwd=tmp_path, env=environment(PYTHONPATH=os.pathsep.join(map(str, path)))
        )

    first, second, *ours = python("-c", SIDE_BY_SIDE, path=[target, project]).split()  # Ours would hide theirs.
    assert first == second == "user" and all(Path(file).is_relative_to(target) for file in ours)

    callgate, theirs_first = target / "bin/callgate", [project, target]
    assert "Keep these keys" in python(callgate, "init", project, path=theirs_first)
    if packed is as_wheel:  # pip makes the same wheel from the URL, and the demo takes seconds.
        assert "The audit trail" in python(callgate, "demo", "--once", "--listen", "127.0.0.1:0", path=theirs_first)
