"""Things a test may need that a plain checkout lacks. Missing ones skip the test, except in CI."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared_data(relative):
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        missing(f"the public data set {relative} is not in ../shared/data")
    return path


def program(name, *folders):
    search = os.pathsep.join([str(Path(sys.executable).parent), *map(str, folders), os.environ["PATH"]])
    return shutil.which(name, path=search) or missing(f"{name} is not installed")


def module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"the Python package {name} is not installed")
    return importlib.import_module(name)
