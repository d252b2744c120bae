"""An open-loop load of ten times what the server can take: requests come on time, answered or not.

Of each ten requests, one is a raw frame and one a tensor over gRPC. All go to one model's queue.
The server's memory may grow only by what its limits allow: bodies, gRPC uploads and unread replies.
"""

import asyncio
import random
import re
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import uvloop

from quantrt.console import say
from quantrt.vision.images import decode_image
from service.grpc.server import MAX_UPLOADS
from service.settings import ServerSettings
from serving_harness import servers
from serving_harness.fixtures import make_models
from serving_harness.load import drive, first_reply, grpc_infer
from serving_harness.workloads import grpc_request, nv12

ROUTE = "/v1/models/segmenter/segment?format=png"
FACTOR, SECONDS, MAX_CONNECTIONS = 10, 10, 500


def overload(work, jpeg):
    make_models(work)
    # One worker, so that the other core of a small machine can make the load.
    command = servers.quantrt(work / "bundles", "--workers", 1, *servers.GRPC)
    with servers.running("overload", command, work) as (process, port):
        first_reply(port, (ROUTE, jpeg))
        capacity = len(drive(port, (ROUTE, jpeg), 4, 3)[0]) / 3
        raw, frame = nv12(decode_image(jpeg)[:720, :1280].copy())
        tensor = grpc_request("segmenter", np.zeros((1, 3, 512, 512), np.float32))
        requests = [("jpeg", _post(ROUTE, jpeg))] * 8 + [
            ("raw", _post(f"{ROUTE}&{raw}", frame)),
            ("grpc", tensor),
        ]
        budget = ServerSettings().max_held_bytes
        # gRPC keeps its own copy of each upload and reply.
        allowed_mb = _peak_mb(process) + (budget + 2 * (MAX_UPLOADS * len(tensor) + budget)) / 1e6
        started = time.perf_counter()
        with grpc_infer(process.grpc_port) as infer:
            by_status = uvloop.run(_flood(port, infer, requests, FACTOR * capacity))
        elapsed_s = time.perf_counter() - started
        peak_mb = _peak_mb(process)
    say(f"Capacity {capacity:.0f}/s; offered {FACTOR * capacity:.0f}/s")
    say(f"Peak resident memory {peak_mb:.0f} MB; the limits allow {allowed_mb:.0f}")
    for status, times in sorted(by_status.items()):
        p50, p99 = 1000 * np.percentile(times, [50, 99])
        say(f"  {status}: {len(times) / elapsed_s:.0f} replies/s, p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    served = {"jpeg 200", "raw 200", "grpc OK"}
    refused = {"jpeg 429", "raw 429", "grpc RESOURCE_EXHAUSTED"}
    return set(by_status) == served | refused and peak_mb <= allowed_mb


def _peak_mb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def _post(path, body):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def _flood(port, infer, requests, per_second):
    idle, by_status, slots = [], defaultdict(list), asyncio.Semaphore(MAX_CONNECTIONS)

    async def send_grpc(due, kind, request):
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        async with slots:
            call = infer.future(request, timeout=60)
            call.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
            await ended.wait()
        by_status[f"{kind} {call.code().name}"].append(time.perf_counter() - due)

    async def send(due, kind, request):
        async with slots:
            reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            # From when it was due, so that a load that falls behind cannot flatter the server.
            by_status[f"{kind} {int(head[9:12])}"].append(time.perf_counter() - due)
            await writer.drain()
            idle.append((reader, writer))

    started, sent, order = time.perf_counter(), [], random.Random(0)
    for index in range(int(SECONDS * per_second)):
        due = started + index / per_second
        while time.perf_counter() < due:
            await asyncio.sleep(0.001)
        kind, request = order.choice(requests)
        sent.append(asyncio.create_task((send_grpc if kind == "grpc" else send)(due, kind, request)))
    await asyncio.wait_for(asyncio.gather(*sent), 60)
    for _, writer in idle:
        writer.close()
    return by_status
