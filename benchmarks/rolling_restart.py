"""Two replicas behind HAProxy on loopback, restarted in turn under load. Exits 1 if a request fails.

Neither HAProxy nor the clients retry, and HAProxy learns of a stop only from the readiness probe.
With --stop-delay 0, requests fail. Needs haproxy.
"""

import argparse
import csv
import io
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
from PIL import Image
from serving_harness.fixtures import build
from serving_harness.load import connect, post

import quantrt.demo
from quantrt.cli.demo.processes import request
from quantrt.console import note
from quantrt.demo.scenes import make_scene
from quantrt.errors import MachineError, QuantrtError

_SAMPLES = Path(quantrt.demo.__file__).parent / "samples"
_ROUTE = "/v1/models/detector/detect"
_PATIENCE_S = 120
_MAX_REQUESTS_EACH = 200_000
_BALANCER = """\
defaults
    mode {mode}
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    timeout check 5s
listen statistics
    mode http
    bind 127.0.0.1:{statistics}
    stats uri /
listen replicas
    bind 127.0.0.1:{front}
    balance roundrobin
    option httpchk GET /v2/health/ready
    default-server check inter 500ms fall 2 rise 2
    server 0 127.0.0.1:{replicas[0]}
    server 1 127.0.0.1:{replicas[1]}
"""


def wait_until(condition, what):
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(MachineError):  # No answer yet.
            if condition():
                return
        time.sleep(0.1)
    raise MachineError(f"Waited {_PATIENCE_S} s for {what}.")


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


class Fleet:
    """The replicas and their balancer, which all end with `stack`."""

    def __init__(self, stack, work, options):
        self._stack, self._work, self._stop_delay_s = stack, work, options.stop_delay
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            self.front, self._statistics, *self._ports = [each.getsockname()[1] for each in sockets]
        self._replicas = [self._start(0), self._start(1)]
        ports = {"front": self.front, "statistics": self._statistics, "replicas": self._ports}
        (work / "haproxy.cfg").write_text(_BALANCER.format(mode=options.mode, **ports))
        stack.enter_context(running("haproxy", "-q", "-db", "-f", work / "haproxy.cfg"))
        for index in (0, 1):
            self._await_health(index, "UP")

    def restart(self, index):
        """Return when the balancer sends traffic to the new process."""
        self._replicas[index].terminate()
        if status := self._replicas[index].wait(self._stop_delay_s + _PATIENCE_S):
            raise MachineError(f"Replica {index} stopped with status {status}.")
        self._await_health(index, "DOWN")
        self._replicas[index] = self._start(index)
        self._await_health(index, "UP")

    def answered(self, index):
        statistics = json.loads(request(f"http://127.0.0.1:{self._ports[index]}", "/v1/stats"))
        return sum(model["requests"] for model in statistics["models"])

    def _start(self, index):
        flags = ["--host", "127.0.0.1", "--port", self._ports[index], "--stop-delay", self._stop_delay_s]
        flags += ["--backend", "onnxruntime", "--threads", 1]
        command = [sys.executable, "-m", "quantrt", "serve", self._work / "detector", *flags]
        return self._stack.enter_context(running(*command))

    def _await_health(self, index, wanted):
        def reached():
            table = request(f"http://127.0.0.1:{self._statistics}", "/;csv").decode()
            (row,) = (row for row in csv.DictReader(table.splitlines()) if row["svname"] == str(index))
            # HAProxy calls a server UP before its first check.
            return row["status"] == wanted and (wanted == "DOWN" or row["check_status"] == "L7OK")

        wait_until(reached, f"HAProxy to see replica {index} as {wanted}")


def send_until(done, port, image, expected, keep_alive):
    outcomes = Counter()
    with connect(port) as connection:
        while not done.is_set() and outcomes.total() < _MAX_REQUESTS_EACH:
            try:
                reply, body = post(connection, _ROUTE, image)
                if reply.status != 200:
                    outcome = f"status {reply.status}"
                else:
                    outcome = "ok" if json.loads(body)["detections"] == expected else "wrong answer"
            except (OSError, HTTPException) as error:
                outcome = type(error).__name__
            outcomes[outcome] += 1
            if outcome != "ok" or not keep_alive:
                connection.close()
    if not done.is_set():
        raise MachineError("A client reached its limit before the restarts ended. Give fewer --rounds.")
    return outcomes


def roll(work, options):
    build(_SAMPLES / "detector.onnx", _SAMPLES / "detector.toml", work / "detector")
    file = io.BytesIO()
    Image.fromarray(make_scene(np.random.default_rng(0)).rgb).save(file, "JPEG")
    image, done = file.getvalue(), threading.Event()
    with ExitStack() as stack:
        fleet = Fleet(stack, work, options)
        expected = json.loads(request(f"http://127.0.0.1:{fleet.front}", _ROUTE, image))["detections"]
        pool = stack.enter_context(ThreadPoolExecutor(options.clients))
        stack.callback(done.set)
        clients = [
            pool.submit(send_until, done, fleet.front, image, expected, keep_alive=number % 2 == 0)
            for number in range(options.clients)
        ]
        for index in (0, 1) * options.rounds:
            # To restart a replica that has no traffic would prove nothing.
            wait_until(lambda i=index: fleet.answered(i) >= 100, f"traffic on replica {index}")
            fleet.restart(index)
        done.set()
        return sum((client.result() for client in clients), Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", choices=("http", "tcp"), default="http", help="tcp balances connections")
    parser.add_argument("--stop-delay", type=float, default=3, help="the replicas' own flag")
    parser.add_argument("--rounds", type=int, default=3, help="each restarts both replicas")
    parser.add_argument("--clients", type=int, default=8, help="every other one keeps its connection")
    options = parser.parse_args()
    if options.rounds < 1 or options.clients < 2:
        parser.error("it takes at least one round and two clients")
    try:
        if shutil.which("haproxy") is None:
            raise MachineError("haproxy is not on PATH. On Debian: apt-get install haproxy")
        with tempfile.TemporaryDirectory() as work:
            outcomes = roll(Path(work), options)
    except QuantrtError as error:
        note(str(error))
        return error.exit_status
    requests, failures = outcomes.total(), {cause: n for cause, n in outcomes.items() if cause != "ok"}
    print(json.dumps(vars(options) | {"requests": requests, "failures": failures}))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
