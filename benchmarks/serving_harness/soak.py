"""Mixed requests while models reload. Each answer is compared with the one that its request got alone."""

import base64
import hashlib
import json
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferResponse

import quantrt.demo
from quantrt.console import say
from quantrt.demo.scenes import make_scene
from quantrt.vision.draw import to_jpeg
from serving_harness import servers
from serving_harness.fixtures import build
from serving_harness.load import connect, first_reply, grpc_infer, post, resident_mb
from serving_harness.workloads import binary_v2, form, grpc_request, nv12

SAMPLES = Path(quantrt.demo.__file__).parent / "samples"
CONNECTIONS, IMAGES, RELOAD_S, LIMIT_S = 8, 24, 0.5, 3600
DETECT, SEGMENT = "/v1/models/detector/detect", "/v1/models/segmenter/segment"


def make_repository(work):
    """The detector has a hidden version 2 with other labels, and a hidden version 3 that is damaged."""
    folder, rng = work / "soak", np.random.default_rng(0)
    shutil.rmtree(folder, ignore_errors=True)
    (work / "scenes").mkdir(parents=True, exist_ok=True)
    for index in range(32):
        (work / "scenes" / f"{index}.jpg").write_bytes(to_jpeg(make_scene(rng).rgb))
    for name in ("detector", "segmenter"):
        options = ("--calib", work / "scenes", "--gate", "off")
        build(SAMPLES / f"{name}.onnx", SAMPLES / f"{name}.toml", folder / name / "1", *options)
    manifest = shutil.copytree(folder / "detector/1", folder / "detector/.2") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"circle"', '"disc"'))
    (shutil.copytree(folder / "detector/1", folder / "detector/.3") / "model.onnx").write_bytes(b"")
    return folder


def make_requests():
    rng, requests = np.random.default_rng(1), []
    images = [to_jpeg(make_scene(rng, (120 + index, 160)).rgb) for index in range(IMAGES)]
    for index, image in enumerate(images):
        tensor = rng.random((1, 3, 128, 128), np.float32)
        raw, frame = nv12(make_scene(rng, (120 + 2 * index, 160)).rgb)
        requests += [
            (DETECT, image),
            (f"{DETECT}?classes=0,2&score_threshold=0.1", *form(image)),
            (DETECT, json.dumps({"image": base64.b64encode(image).decode()}).encode()),
            (DETECT, *form(image, images[index - 1])),
            (f"{SEGMENT}?format={('json', 'png', 'polygons', 'overlay')[index % 4]}", image),
            ("/v2/models/detector/infer", *binary_v2(tensor, "FP32", "fine")),
            (DETECT, image[: 700 + index]),
            (f"/v1/models/absent-{index}/detect", image),
            (f"{DETECT}?{raw}", frame),
            (f"{SEGMENT}?{raw}&tile=96", frame),
            (f"{DETECT}?{raw}", frame[index + 1 :]),
            grpc_request("detector", tensor),
            grpc_request(("detector", "absent")[index % 2], tensor[:, :2]),
        ]
    return requests


def ask(connection, infer, request):
    """Return the version that answered, the status, and a digest of the answer without its timing."""
    if isinstance(request, bytes):
        try:
            body = infer(request, timeout=60)
        except grpc.RpcError as error:
            return None, error.code().name, error.details()
        return ModelInferResponse.FromString(body).model_version, "OK", hashlib.sha256(body).digest()
    reply, body = post(connection, *request)
    if reply.headers["content-type"] == "application/json":
        content = json.loads(body, object_hook=lambda fields: fields | {"timing_ms": None})
        body = json.dumps(content).encode()
    return reply.headers["quantrt-model-version"], reply.status, hashlib.sha256(body).digest()


def switch(connection, folder, version):
    """Make `version` the detector's newest, reload both models, and return the detector's status."""
    for number in "23":
        shown, hidden = folder / "detector" / number, folder / "detector" / f".{number}"
        source, target = (hidden, shown) if number == version else (shown, hidden)
        if source.exists():
            source.rename(target)
    post(connection, "/v2/repository/models/segmenter/load")
    return post(connection, "/v2/repository/models/detector/load")[0].status


def soak(work, count):
    folder, requests = make_repository(work), make_requests()
    with servers.running("soak", servers.quantrt(folder, "--allow-load", *servers.GRPC), work) as (
        process,
        port,
    ):
        first_reply(port, requests[0])
        right = set()
        with connect(port) as connection, grpc_infer(process.grpc_port) as infer:
            for version in "21":
                switch(connection, folder, version)
                right |= {(index, *ask(connection, infer, request)) for index, request in enumerate(requests)}
        statuses, reloads, memory_mb = _mix(process, port, folder, requests, right, count)
    say(f"Replies by status: {dict(statuses)}")
    say(f"Reloads of both models, by the detector's status: {dict(reloads)}")
    say(f"Resident MB after each tenth: {memory_mb}")
    return statuses.total() == count and set(statuses) <= {
        200,
        400,
        404,
        "OK",
        "INVALID_ARGUMENT",
        "NOT_FOUND",
    }


def _mix(process, port, folder, requests, right, count):
    tickets, done, deadline = iter(range(count)), threading.Event(), time.monotonic() + LIMIT_S
    memory_mb = []

    def client(seed):
        rng, statuses = random.Random(seed), Counter()
        with connect(port) as connection, grpc_infer(process.grpc_port) as infer:
            while time.monotonic() < deadline and (ticket := next(tickets, None)) is not None:
                index = rng.randrange(len(requests))
                answer = ask(connection, infer, requests[index])
                statuses[answer[1] if (index, *answer) in right else f"wrong {answer[1]}"] += 1
                if (ticket + 1) % max(1, count // 10) == 0:
                    memory_mb.append(round(resident_mb(process)))
        return statuses

    def reloader():
        reloads = Counter()
        with connect(port) as connection:
            while not done.wait(RELOAD_S):
                reloads[switch(connection, folder, "231"[reloads.total() % 3])] += 1
        return reloads

    with ThreadPoolExecutor(CONNECTIONS + 1) as pool:
        reloading = pool.submit(reloader)
        try:
            statuses = sum(pool.map(client, range(CONNECTIONS)), Counter())
        finally:
            done.set()
    return statuses, reloading.result(), memory_mb
