"""The last release, from the repository's history."""

import subprocess

from tests.support.needs import ROOT, missing, program

RELEASE = "1326b0e"


def unpack_release(folder):
    archive = subprocess.run([program("git"), "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"this checkout's history lacks the released commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder
