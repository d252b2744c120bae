"""`quantrt predict` on a 1080p H.264 file and on an RTSP server that is restarted. Exits 1 on a fault.

    micromamba create -p mtx -c conda-forge mediamtx
    python benchmarks/video.py DETECTOR --mediamtx mtx/bin/mediamtx --work SCRATCH

DETECTOR is the bundle that `quantrt demo` builds. The video shows three shapes that move to and fro.
The RTSP server listens only on loopback.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

from quantrt.console import say
from quantrt.demo.scenes import make_scene

RATE, LOOP, PASSWORD, LIMIT_S = 30, 60, "open-sesame", 1800


def make_loop(path):
    rng = np.random.default_rng(1000)
    while len((scene := make_scene(rng, (1080, 1920))).class_ids) != 3:
        pass
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", RATE, options={"preset": "ultrafast", "g": "30", "crf": "30"}
        )
        stream.width, stream.height, stream.pix_fmt = 1920, 1080, "yuv420p"
        for index in range(LOOP):
            shift = np.float32([[1, 0, 60 * np.sin(2 * np.pi * index / LOOP)], [0, 1, 0]])
            rgb = cv2.warpAffine(scene.rgb, shift, (1920, 1080), borderMode=cv2.BORDER_REPLICATE)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode())


def repeat(loop, output, frames, rate, pause=None):
    """Copy the loop's packets to `output`. `pause` runs before each, and returns True to stop."""
    with av.open(str(loop)) as source:
        stream = output.add_stream_from_template(source.streams.video[0])
        tick, packets = source.streams.video[0].time_base, [each for each in source.demux() if each.size]
        for index in range(frames):
            if pause and pause():
                break
            packet = av.Packet(bytes(packets[index % LOOP]))
            packet.stream, packet.time_base, packet.is_keyframe = (
                stream,
                tick,
                packets[index % LOOP].is_keyframe,
            )
            packet.pts = packet.dts = round(index / rate / tick)
            output.mux(packet)


@contextmanager
def predicting(bundle, source, log):
    """Yield the process, and an iterator of its replies."""
    flags = ["--jsonl", "--track", "--backend", "onnxruntime", "--threads", "1"]
    command = [sys.executable, "-m", "quantrt", "predict", bundle, source, *flags]
    with log.open("w") as errors, psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
        limit = threading.Timer(LIMIT_S, process.kill)
        limit.start()
        try:
            yield process, map(json.loads, process.stdout)
        except BaseException:
            process.kill()
            raise
        finally:
            limit.cancel()


def ids_of(reply):
    return tuple(sorted(each["track_id"] for each in reply["detections"]))


def file_trial(options, loop):
    with av.open(str(video := options.work / "long.mp4"), "w") as output:
        repeat(loop, output, options.frames, RATE)
    numbers, ids, memory_mb = [], set(), []
    with predicting(options.bundle, video, options.work / "file.log") as (process, replies):
        for reply in replies:
            numbers.append(reply["frame"])
            ids.add(ids_of(reply))
            if len(numbers) % (options.frames // 10) == options.frames // 20:
                memory_mb.append(round(process.memory_info().rss / 1e6))
    say(f"File: {len(numbers)} lines of {options.frames}, ids {sorted(ids)}, resident MB {memory_mb}")
    is_flat = max(memory_mb[5:]) < 1.05 * max(memory_mb[:5])
    return not process.wait() and numbers == list(range(options.frames)) and ids == {(1, 2, 3)} and is_flat


@contextmanager
def camera(options, port, loop):
    """Run the RTSP server, and publish the loop to it in real time."""
    rights = [{"action": "publish"}, {"action": "read"}]
    settings = {
        **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "logLevel": "error",
        "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": rights}],
        "paths": {"camera": {}},
    }
    (config := options.work / "mediamtx.yml").write_text(json.dumps(settings))
    stop = threading.Event()

    def publish():
        with (
            suppress(av.FFmpegError),
            av.open(url_of(port), "w", "rtsp", options={"rtsp_transport": "tcp"}) as out,
        ):
            repeat(loop, out, LIMIT_S * options.rate, options.rate, lambda: stop.wait(1 / options.rate))

    with psutil.Popen([options.mediamtx, config], cwd=options.work) as server:
        publisher = threading.Thread(target=publish)
        try:
            while not server.net_connections():
                time.sleep(0.1)
            publisher.start()
            if any(each.laddr.ip != "127.0.0.1" for each in server.net_connections()):
                sys.exit(
                    "This mediamtx listens beyond loopback. Turn its other protocols off in this script."
                )
            time.sleep(1)
            yield
        finally:
            server.kill()
            stop.set()
    publisher.join()


def url_of(port):
    return f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/camera"


def rtsp_trial(options, loop):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, halves = options.work / "rtsp.log", []
    with ExitStack() as stack:
        with camera(options, port, loop):
            process, replies = stack.enter_context(predicting(options.bundle, url_of(port), log))
            halves.append(list(islice(replies, 150)))
        time.sleep(2)
        with camera(options, port, loop):
            halves.append(list(islice(replies, 170))[20:])  # The first ones may be from before the restart.
            process.send_signal(signal.SIGINT)
            rest = list(replies)
    say(log.read_text().rstrip())
    for half in halves:
        dropped, ids = half[-1]["dropped"] - half[0]["dropped"], sorted(set(map(ids_of, half)))
        times = f"{half[0]['time_s']:.1f} to {half[-1]['time_s']:.1f} s"
        say(f"RTSP: {len(half)} lines from frame {half[0]['frame']}, {times}, {dropped} dropped, ids {ids}")
    return (
        not process.wait()
        and all(len(half) == 150 and len(set(map(ids_of, half))) == 1 for half in halves)
        and PASSWORD not in log.read_text() + json.dumps([halves, rest])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    path = {"type": lambda text: Path(text).resolve()}
    parser.add_argument("bundle", **path)
    parser.add_argument("--work", required=True, help="a scratch folder", **path)
    parser.add_argument("--mediamtx", help="the RTSP server (default: no RTSP trial)", **path)
    parser.add_argument("--frames", type=int, default=10_000, help="of the file; 0 skips it")
    parser.add_argument("--rate", type=int, default=RATE, help="frames per second over RTSP")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    make_loop(loop := options.work / "loop.mp4")
    trials = [rtsp_trial] * bool(options.mediamtx) + [file_trial] * bool(options.frames)
    passed = [trial(options, loop) for trial in trials]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
