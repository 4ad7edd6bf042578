import os
import subprocess
import sys

from tests.support.commands import environment
from tests.support.needs import ROOT, module


def python(*arguments, **options):
    ran = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    module("hatchling")
    target = tmp_path / "installed"
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-t", target, *tmp_path.glob("*.whl"))
    elsewhere = {"cwd": tmp_path, "env": environment(PYTHONPATH=str(target))}

    assert python("-c", "import callgate_gateway as g; print(g.__file__)", **elsewhere).startswith(str(target))
    for folder in ("callgate_gateway/console/templates", "callgate_gateway/console/static"):
        assert sorted(os.listdir(target / folder)) == sorted(os.listdir(ROOT / "gateway" / folder))
    assert "The audit trail" in python(
        target / "bin/callgate", "demo", "--once", "--listen", "127.0.0.1:0", **elsewhere
    )
