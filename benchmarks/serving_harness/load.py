"""A closed-loop load on loopback, bounded in count and time, and what it costs the server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import numpy as np
import psutil

from quantrt.errors import MachineError
from serving_harness.servers import total

_MAX_REQUESTS = 20_000
_READY_TIMEOUT_S = 90


def connect(port):
    return closing(HTTPConnection("127.0.0.1", port, timeout=60))


@contextmanager
def grpc_infer(port):
    """Yield a function from a serialized request to the serialized response."""
    import grpc

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(
        f"127.0.0.1:{port}", [*options, ("grpc.use_local_subchannel_pool", 1)]
    ) as channel:
        yield channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")


def post(connection, path, body=None, headers=None):
    connection.request("POST", path, body, headers or {})
    reply = connection.getresponse()
    return reply, reply.read()


def first_reply(port, request):
    """Servers listen before their models are loaded."""
    deadline, body = time.monotonic() + _READY_TIMEOUT_S, b"no reply"
    while time.monotonic() < deadline:
        with suppress(OSError, HTTPException), connect(port) as connection:
            reply, body = post(connection, *request)
            if reply.status == 200:
                return reply.headers, body
        time.sleep(0.3)
    raise MachineError(f"{request[0]} did not answer 200: {body[:200]!r}")


def drive(port, request, connections, seconds):
    """Return the latencies of the successes, and the number of failures."""
    latencies, failures, tickets = [], [], iter(range(_MAX_REQUESTS))
    deadline = time.monotonic() + seconds

    def client(_):
        with connect(port) as connection:
            while time.monotonic() < deadline and next(tickets, None) is not None:
                started = time.perf_counter()
                try:
                    status = post(connection, *request)[0].status
                except (OSError, HTTPException):
                    status = 0
                    connection.close()
                (latencies if status == 200 else failures).append(time.perf_counter() - started)

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(client, range(connections)))
    return latencies, len(failures)


def resident_mb(process):
    return total(process, lambda member: member.memory_info().rss) / 1e6


def _clocks(process):
    machine = psutil.cpu_times()
    server = total(process, lambda member: sum(member.cpu_times()[:4]))  # With children that have ended.
    return np.array(
        [time.monotonic(), server, time.process_time(), machine.user + machine.nice + machine.system]
    )


def measure(process, port, request, connections, seconds):
    before = _clocks(process)
    latencies, errors = drive(port, request, connections, seconds)
    wall, server, client, machine = (_clocks(process) - before).tolist()
    if not latencies:
        raise MachineError(f"All {errors} requests failed.")
    p50, p99 = (1000 * np.percentile(latencies, [50, 99])).tolist()
    return {
        "cpu_ms": 1000 * server / len(latencies),
        "per_second": len(latencies) / wall,
        "p50_ms": p50,
        "p99_ms": p99,
        "rss_mb": resident_mb(process),
        "errors": errors,
        "other_load_percent": 100 * max(0, machine - server - client) / wall / psutil.cpu_count(),
    }
