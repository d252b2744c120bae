"""The demo's steps: inspect, build, serve and send requests."""

import io
import shlex
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from quantrt import demo
from quantrt.cli.demo.processes import (
    RunningServer,
    failure_of,
    request,
    request_json,
    run_command,
    running_server,
)
from quantrt.console import say
from quantrt.demo.scenes import make_scene
from quantrt.errors import InputError
from quantrt.files import write_whole
from quantrt.options import BackendChoice
from quantrt.tensors import Array
from quantrt.vision.draw import to_jpeg
from quantrt.vision.results import Detections, Segmentation, draw
from quantrt.vision.tasks import describe_reply

CALIBRATION_SCENES = 64
TIMED_REQUESTS = 20

_SAMPLES = Path(demo.__file__).parent / "samples"
_MODELS = ("detector", "segmenter")
_MARKER = ".quantrt-demo"


def run_tour(out: Path, port: int, backend: BackendChoice, *, keep: bool) -> None:
    _check_port(port)
    out = _claim(out)
    say("[1/4] The sample detector was trained for INT8, but computes its scales at run time.\n")
    run_command("inspect", _sample("detector.onnx"), statuses=(0, 1))

    say(f"\n[2/4] Build it, and a float segmenter, from {CALIBRATION_SCENES} generated images.")
    rng = np.random.default_rng(0)
    for index in range(CALIBRATION_SCENES):
        write_whole(out / "calibration" / f"{index:02}.jpg", to_jpeg(make_scene(rng).rgb))
    for name in _MODELS:
        say()
        inputs = ["--config", _sample(f"{name}.toml"), "--calib", out / "calibration"]
        engine = ["--engine", "none"] if backend == BackendChoice.ONNXRUNTIME else []
        run_command("build", _sample(f"{name}.onnx"), *inputs, "--out", out / name, *engine)

    say("\n[3/4] Serve both bundles.\n")
    chosen = [] if backend == BackendChoice.AUTO else ["--backend", backend]
    with running_server(*(out / name for name in _MODELS), "--port", port, *chosen) as server:
        say("\n[4/4] Send them images that they have not seen.")
        _send_scenes(server.url, rng)  # First, so that the reply on show is not a cold one.
        _show_results(server.url, out, rng)
        _show_latency(server.url)
        say(f"\nThe results are drawn in {out / 'detections.jpg'} and {out / 'segments.jpg'}")
        say("With your own model: quantrt build MODEL.onnx --preset NAME --calib IMAGES --out BUNDLE")
        if keep:
            _wait_for_interrupt(server)
        else:
            say("To try these models in a browser: quantrt demo --keep")


def _check_port(port: int) -> None:
    """Fail early if the port is in use. The server would notice only after both builds."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"Port {port} is taken or not allowed. Leave --port out for a free one.") from error


def _claim(out: Path) -> Path:
    """Mark `out` as the demo's folder. Refuse one with other files, since each run overwrites its own."""
    ours = (out / _MARKER).is_file()
    if out.exists() and not ours and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"'{out}' holds something that the demo did not write, so it is left alone. "
            "Give --out a new or empty folder."
        )
    write_whole(out / _MARKER, b"Made by quantrt demo, which overwrites its own files here.\n")
    return out.absolute() if str(out).startswith("-") else out


def _sample(name: str) -> Path:
    path = _SAMPLES / name
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _busy_scene(rng: np.random.Generator) -> Array:
    while len(set((scene := make_scene(rng)).class_ids)) < 3:
        pass
    return scene.rgb


def _show_results(url: str, out: Path, rng: np.random.Generator) -> None:
    rgb = _busy_scene(rng)
    jpeg = to_jpeg(rgb)
    write_whole(out / "scene.jpg", jpeg)
    models = {model["name"]: model for model in request_json(url, "/v1/models")["models"]}
    replies = {}
    for name, model in models.items():
        say(f"\n$ curl --data-binary {shlex.quote('@' + str(out / 'scene.jpg'))} {url}{model['route']}")
        replies[name] = request_json(url, model["route"], jpeg)
        say(describe_reply(replies[name]))

    found = replies["detector"]["detections"]
    boxes = Detections(*(np.array([each[key] for each in found]) for key in ("box", "score", "class_id")))
    write_whole(out / "detections.jpg", to_jpeg(draw(rgb, boxes, models["detector"]["labels"])))
    png = request(url, models["segmenter"]["route"] + "?format=png", jpeg)
    masks = Segmentation(np.asarray(Image.open(io.BytesIO(png))))
    write_whole(out / "segments.jpg", to_jpeg(draw(rgb, masks, models["segmenter"]["labels"])))


def _send_scenes(url: str, rng: np.random.Generator) -> None:
    routes = [model["route"] for model in request_json(url, "/v1/models")["models"]]
    for _ in range(TIMED_REQUESTS):
        jpeg = to_jpeg(make_scene(rng).rgb)
        for route in routes:
            request(url, route, jpeg)


def _show_latency(url: str) -> None:
    say(f"\nLatency in ms over {TIMED_REQUESTS + 1} images each, from {url}/v1/stats")
    say(f"  {'model':<11}{'backend':<13}{'inference p50':>13}{'total p50':>11}{'total p95':>11}")
    for model in request_json(url, "/v1/stats")["models"]:
        inference, total = model["latency_ms"]["inference"], model["latency_ms"]["total"]
        figures = f"{inference['p50']:13.1f}{total['p50']:11.1f}{total['p95']:11.1f}"
        say(f"  {model['name']:<11}{model['backend']:<13}{figures}")


def _wait_for_interrupt(server: RunningServer) -> None:
    with suppress(KeyboardInterrupt):
        say(f"\nThe server is still up: open {server.url}/ in a browser, and press Ctrl-C to stop.")
        say("Its models know only circles, squares and triangles, so use the page's sample image.")
        if server.process.wait():
            raise failure_of(server.process, "serve")
