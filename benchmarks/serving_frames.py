"""CPU time of a raw frame, a video frame and a gRPC tensor, beside the best JPEG peer and Triton.

    pip install -e '.[dev]' scikit-image
    python benchmarks/serving_frames.py --work SCRATCH

All servers run at once and take turns in short, shuffled rounds, so other load reaches each alike.
A ratio is the median over the rounds. Exits 1 if one misses its target. The first run installs the two peers.
"""

import argparse
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from serving_harness import servers
from serving_harness.fixtures import OBJECTS, make_models, make_photo, make_video
from serving_harness.load import connect, first_reply, grpc_infer, post
from serving_harness.workloads import build_request, check_reply, grpc_request, nv12
from tritonclient.grpc.service_pb2 import ModelInferResponse

from quantrt.console import note, say
from quantrt.errors import MachineError, QuantrtError
from quantrt.vision.images import decode_image

CONNECTIONS, EACH, FRAMES = 4, 10, 180
TARGETS = [
    ("raw NV12", "FastAPI JPEG", 0.25),
    ("H.264 frame", "FastAPI JPEG", 0.30),
    ("gRPC tensor", "Triton gRPC tensor", 1),
    ("JPEG", "baseline JPEG", 1),
]


def cpu_ms(process):
    """From the scheduler's nanosecond counters: the usual ones tick only every 10 ms."""

    def of_one(member):
        tasks = Path(f"/proc/{member.pid}/task").glob("*/schedstat")
        return sum(int(file.read_text().split()[0]) for file in tasks) / 1e6

    return servers.total(process, of_one)


def per_request(process, client):
    before = cpu_ms(process)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(lambda _: client(), range(CONNECTIONS)))
    return (cpu_ms(process) - before) / (CONNECTIONS * EACH)


def over_http(server, request, work):
    process, port = server
    check_reply("detect", "raw", *first_reply(port, request), None, work)

    def client():
        with connect(port) as connection:
            if any(post(connection, *request)[0].status != 200 for _ in range(EACH)):
                raise MachineError(f"A request to {request[0]} failed.")

    return partial(per_request, process, client)


def over_grpc(server, model, stack):
    request = grpc_request(model, np.random.default_rng(0).random((1, 3, 640, 640), np.float32))
    infer = stack.enter_context(grpc_infer(server[0].grpc_port))
    (output,) = ModelInferResponse.FromString(
        infer(request, wait_for_ready=True, timeout=60)
    ).raw_output_contents
    check_reply("tensor", "raw", None, output, None, None)
    return partial(per_request, server[0], lambda: [len(infer(request, timeout=60)) for _ in range(EACH)])


def per_frame(bundle, video):
    """Time two whole groups of pictures in the middle. The command cannot run ahead of its pipe."""
    command = [sys.executable, "-m", "quantrt", "predict", bundle, video, "--jsonl", "--threads", "1"]
    marks = []
    with psutil.Popen(
        [*command, "--backend", "onnxruntime"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        for index, line in enumerate(child.stdout):
            if len(json.loads(line)["detections"]) != OBJECTS:
                raise MachineError("The answer for a video frame is wrong.")
            if index in (10, 130):
                marks.append(cpu_ms(child))
    return (marks[1] - marks[0]) / 120


def start_workloads(options, stack):
    work = options.work
    jpeg = (options.image or make_photo(work / "photo.jpg")).read_bytes()
    rgb, detect = decode_image(jpeg), "/v1/models/detector/detect"
    if not (video := work / f"pan-{len(jpeg)}.mp4").exists():
        make_video(video, rgb, FRAMES)
    if not (work / "bundles").exists():
        make_models(work)

    def start(name, command=None):
        servers.install(name, work)
        return stack.enter_context(servers.running(name, command or servers.SERVERS[name].command, work))

    flags, (raw, frame) = (work / "bundles/detector", "--access-log"), nv12(rgb)
    own, triton = start("quantrt", servers.quantrt(*flags, *servers.GRPC)), start("triton")
    workloads = {
        "FastAPI JPEG": over_http(
            start("fastapi"), ("/detect", *build_request("detect", "multipart", jpeg)), work
        ),
        "JPEG": over_http(own, (detect, jpeg), work),
        "raw NV12": over_http(own, (f"{detect}?{raw}", frame), work),
        "H.264 frame": partial(per_frame, work / "bundles/detector", video),
        "gRPC tensor": over_grpc(own, "detector", stack),
        "Triton gRPC tensor": over_grpc(triton, "tensor", stack),
    }
    if options.baseline:
        # It builds its own bundle, since it may not read a newer manifest.
        older, model = ("env", f"PYTHONPATH={options.baseline}"), work / "models/detector"
        build = [f"{model}.onnx", "--config", f"{model}.toml", "--precision", "fp32", "--engine", "none"]
        command = [
            *older,
            sys.executable,
            "-m",
            "quantrt",
            "build",
            *build,
            "--out",
            work / "baseline/detector",
        ]
        subprocess.run(command, cwd=work, check=True, capture_output=True)
        baseline = start("baseline", (*older, *servers.quantrt(work / "baseline", "--access-log")))
        workloads = {"baseline JPEG": over_http(baseline, (detect, jpeg), work), **workloads}
    return workloads


def run(options):
    options.work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        workloads, rounds = start_workloads(options, stack), []
        for seed in range(1 + options.rounds):
            order = random.Random(seed).sample(list(workloads), len(workloads))
            rounds.append({name: workloads[name]() for name in order})
            note(json.dumps({name: round(ms, 1) for name, ms in rounds[-1].items()}))
    rounds, met = rounds[1:], True  # The first one warms up.
    say(f"Load average: {psutil.getloadavg()[0]:.1f} on {psutil.cpu_count()} cores")
    for name, peer, target in (each for each in TARGETS if each[1] in workloads):
        ratios = [each[name] / each[peer] for each in rounds]
        own_ms, peer_ms = (median(each[key] for each in rounds) for key in (name, peer))
        met &= median(ratios) <= target
        say(
            f"{name}: {own_ms:.1f} ms, {peer}: {peer_ms:.1f} ms. "
            f"Ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), target {target}"
        )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    folder = {"type": lambda text: Path(text).resolve()}
    parser.add_argument("--work", required=True, help="a scratch folder", **folder)
    parser.add_argument("--image", type=Path, help="a JPEG; the default is a 1920x1080 mosaic of photographs")
    parser.add_argument("--baseline", help="an older source folder, to compare JPEG requests with", **folder)
    parser.add_argument("--rounds", type=int, default=31)
    try:
        sys.exit(0 if run(parser.parse_args()) else 1)
    except (QuantrtError, OSError) as error:
        note(f"error: {error}")
        sys.exit(getattr(error, "exit_status", 2))


if __name__ == "__main__":
    main()
