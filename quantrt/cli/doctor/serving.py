"""The self-test's last step: serve the samples under a short load, and reload each in the middle of it."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from quantrt.cli.demo.processes import request, request_json
from quantrt.errors import MachineError
from quantrt.files import decode_text
from quantrt.runtime.children import ChildResult, python_command, python_environment

_READY = "Listening on "
_CLIENTS, _REQUESTS = 8, 64
# The user's own server settings, such as an API key or TLS, do not apply to this one.
_KEPT_VARIABLES = ("QUANTRT_BACKEND", "QUANTRT_CUDA")


def serve_under_load(bundles: Sequence[Path], engine_dir: Path, images: Sequence[bytes]) -> dict[str, str]:
    """Return a line for each model. Raise MachineError if any request fails."""
    with _server(bundles, engine_dir) as url:
        models = request_json(url, "/v1/models")["models"]
        lines = {model["name"]: _load(url, model["name"], model["route"], images) for model in models}
        request(url, "/v2/health/live")
    return lines


def _load(url: str, name: str, route: str, images: Sequence[bytes]) -> str:
    def send(index: int) -> float:
        start = time.perf_counter()
        request(url, route, images[index % len(images)])
        return 1000 * (time.perf_counter() - start)

    with ThreadPoolExecutor(_CLIENTS) as clients:
        start = time.perf_counter()
        latencies_ms = sorted(clients.map(send, range(_REQUESTS)))
        rate = _REQUESTS / (time.perf_counter() - start)
        reloading = clients.submit(request, url, f"/v2/repository/models/{name}/load", b"{}")
        during = 0
        while not (during and reloading.done()):
            during += len(list(clients.map(send, range(_CLIENTS))))
        reloading.result()
    return (
        f"{rate:.0f} images/s from {_CLIENTS} clients, p50 {latencies_ms[_REQUESTS // 2]:.1f} ms; "
        f"reloaded during {during} more requests, and none failed"
    )


@contextmanager
def _server(bundles: Sequence[Path], engine_dir: Path) -> Iterator[str]:
    flags = ["--host=127.0.0.1", "--port=0", "--allow-load", f"--engine-dir={engine_dir}"]
    command = python_command("quantrt", ["serve", *map(os.fspath, bundles), *flags])
    env = {
        k: v for k, v in python_environment().items() if not k.startswith("QUANTRT_") or k in _KEPT_VARIABLES
    }
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, errors="replace"
        ) as server,
    ):
        try:
            if line := next((line for line in server.stdout or () if line.startswith(_READY)), None):
                yield line.removeprefix(_READY).split()[0]
                server.terminate()
            if (status := server.wait()) != 0 or not line:
                log.seek(0)
                done = ChildResult(status, "", decode_text(log.read(), "replace"))
                raise MachineError(done.error or f"'quantrt serve' {done.ending}.")
        finally:
            server.terminate()
