import subprocess

from tests.support.needs import program


def is_running(pid):
    listed = subprocess.run([program("ps"), "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1] not in ("", "Z")
