"""Real Redis servers on loopback: one alone, a cluster, or a master with a replica and a Sentinel."""

import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.gateway import unused_port
from tests.support.needs import program


def wait_for(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while True:
        with suppress(redis.RedisError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "a server did not get ready"
        time.sleep(0.02)


class RedisServer:
    def __init__(self, folder, *lines, sentinel=False, password=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = unused_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0))
        settings = [f"port {self.port}", "bind 127.0.0.1", f"dir {folder}", "logfile redis.log"]
        settings += [] if sentinel else ["appendonly yes", 'save ""', "repl-diskless-sync-delay 0"]
        settings += [f"requirepass {password}"] if password else []
        (folder / "redis.conf").write_text("\n".join([*settings, *lines, ""]))
        self._command = [program("redis-server"), str(folder / "redis.conf"), *["--sentinel"] * sentinel]

    def start(self):
        self.process = subprocess.Popen(self._command)
        wait_for(self.client.ping)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.client.close()
        self.kill()


@contextmanager
def redis_cluster(folder):
    with ExitStack() as stack:
        nodes, buses = [], []
        for number in range(3):
            buses.append(unused_port())
            lines = "cluster-enabled yes", f"cluster-port {buses[-1]}"
            nodes.append(node := stack.enter_context(RedisServer(folder / str(number), *lines)))
            node.client.execute_command("CLUSTER ADDSLOTS", *range(number * 5462, min(16384, (number + 1) * 5462)))
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_for(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        yield nodes


class Watched:
    """A master named `Main`, its replica and a Sentinel."""

    def __init__(self, stack, folder):
        self.master = stack.enter_context(RedisServer(folder / "master"))
        self.replica = stack.enter_context(RedisServer(folder / "replica", f"replicaof 127.0.0.1 {self.master.port}"))
        wait_for(lambda: self.replica.client.info()["master_link_status"] == "up")
        lines = f"sentinel monitor Main 127.0.0.1 {self.master.port} 1", "sentinel down-after-milliseconds Main 1500"
        self.sentinel = stack.enter_context(RedisServer(folder / "sentinel", *lines, sentinel=True))
        wait_for(lambda: [each for each in self.sentinel.client.sentinel_slaves("Main") if each["master-port"]])
        # The first Sentinel listed is not there, as after the loss of a machine.
        sentinels = [f"127.0.0.1:{port}" for port in (unused_port(), self.sentinel.port)]
        self.settings = {"url": "redis://Main/0", "sentinels": sentinels}

    def lose_master(self):
        """Once the replica has all that the master has."""
        written = self.master.client.info()["master_repl_offset"]
        wait_for(lambda: self.replica.client.info()["slave_repl_offset"] >= written)
        self.master.kill()


@contextmanager
def redis_with_sentinel(folder):
    with ExitStack() as stack:
        yield Watched(stack, folder)
