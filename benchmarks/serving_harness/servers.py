"""The servers that are compared: installing, starting and stopping them. Linux only."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from quantrt.errors import MachineError

APPS = Path(__file__).resolve().parent / "peers"
_START_TIMEOUT_S = 180
_QUIET = {
    "BENTOML_DO_NOT_TRACK": "True",
    "DO_NOT_TRACK": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_COMMON = "pillow==13.0.0 onnxruntime==1.32.0"
_FASTAPI = "fastapi==0.168.4 uvicorn[standard]==0.58.0"
_QUICK = "opencv-python-headless==5.1.0.95 simplejpeg==1.9.0 orjson==3.13.0 isal==1.9.1"
_PACKAGES = {
    "fastapi": f"numpy==2.4.6 {_FASTAPI} python-multipart==0.0.37",
    "litserve": "numpy==2.4.6 litserve==0.2.19 python-multipart==0.0.37",
    "bentoml": "numpy==2.4.6 bentoml==1.4.40",
    "kserve": "numpy==2.4.6 kserve==0.21.0",
    # Its worker dies on uvloop 0.24, and pip finds no matching pair of instrumentations by itself.
    "mlserver": "numpy==2.4.6 mlserver==1.7.1 uvloop==0.21.0 httptools==0.9.0 "
    "opentelemetry-instrumentation-fastapi==0.66b2 opentelemetry-instrumentation-grpc==0.66b2",
    "triton": "numpy==1.26.4 nvidia-pytriton==0.7.0",
    "prototype": f"numpy==2.4.6 {_FASTAPI} {_QUICK}",
}


@dataclass(frozen=True)
class Server:
    command: tuple[str, ...]
    routes: dict[str, tuple[str, str]]  # workload -> how the request is encoded, and its path
    has_workers: bool = False


GRPC = ("--grpc-port", "{grpc_port}")


def quantrt(*arguments):
    flags = ("--port", "{port}", "--backend", "onnxruntime", "--threads", "1")
    return (sys.executable, "-m", "quantrt", "serve", *map(str, arguments), *flags)


def _app(name):
    return ("{bin}/python", str(APPS / f"{name}_app.py"))


def _routes(encoding, path):
    return {workload: (encoding, path.format(workload)) for workload in ("detect", "segment")}


_FORM, _V2 = _routes("multipart", "/{}"), "/v2/models/{}/infer"
_TENSOR = {"tensor": ("v2", _V2.format("tensor"))}
_BENTOML = ("{bin}/bentoml", "serve", "bentoml_app:Vision", "--working-dir", str(APPS), "--do-not-track")
_OWN = {
    "detect": ("raw", "/v1/models/detector/detect"),
    "segment": ("raw", "/v1/models/segmenter/segment?format=png"),
}
SERVERS = {
    "quantrt": Server(
        quantrt("{work}/bundles", "--access-log"), _OWN | {"tensor": ("v2", _V2.format("detector"))}
    ),
    "quantrt-full": Server(quantrt("{work}/bundles", "--access-log", "--no-scaled-decode"), _OWN),
    "prototype": Server(_app("prototype"), _routes("raw", "/{}") | _TENSOR),
    "fastapi": Server(_app("fastapi"), _FORM, has_workers=True),
    "litserve": Server(_app("litserve"), _FORM, has_workers=True),
    "bentoml": Server((*_BENTOML, "--host", "127.0.0.1", "--port", "{port}"), _FORM, has_workers=True),
    "kserve": Server(_app("kserve"), _routes("v2json", _V2)),
    "mlserver": Server(_app("mlserver"), _routes("v2json", _V2), has_workers=True),
    "triton": Server(_app("triton"), _routes("v2", _V2) | _TENSOR, has_workers=True),
}


def install(name, work):
    folder = work / "venvs" / name
    if name not in _PACKAGES or (folder / "installed").exists():
        return
    packages = f"{_COMMON} {_PACKAGES[name]}".split()
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *packages]).returncode:
        raise MachineError(f"Cannot install {name}. Its pins need Python 3.11 on x86-64 Linux.")
    (folder / "installed").touch()


def tree(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def total(process, measure):
    result = 0
    for member in tree(process):
        with suppress(psutil.NoSuchProcess):
            result += measure(member)
    return result


def _listens_on(process, port):
    return total(process, lambda member: _count_listeners(member, port)) > 0


def _count_listeners(member, port):
    addresses = [each.laddr for each in member.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    if any(address.ip not in ("127.0.0.1", "::1", "::ffff:127.0.0.1") for address in addresses):
        raise MachineError(f"A server listens beyond loopback, on {addresses}. It was stopped.")
    return sum(address.port == port for address in addresses)


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(name, command, work, workers=1):
    """Yield the process and its port once it listens, and then end its process group.

    The process has the attribute `grpc_port`, for a server that was told to listen there.
    """
    ports, programs, log = _free_ports(3), work / "venvs" / name / "bin", work / "logs" / f"{name}.log"
    for key, value in {"bin": programs, "work": work, "port": ports[0], "grpc_port": ports[2]}.items():
        command = [word.replace(f"{{{key}}}", str(value)) for word in command]
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        settings = {"MODELS": work / "models", "WORKERS": workers}
        settings |= zip(("PORT", "PORT2", "PORT3"), ports, strict=True)
        env = os.environ | _QUIET | {f"BENCH_{key}": str(value) for key, value in settings.items()}
        if name in _PACKAGES:
            env.update(PATH=f"{programs}:{env['PATH']}", PYTHONPATH=str(APPS), BENTOML_HOME=scratch)
        process = psutil.Popen(
            command, cwd=scratch, env=env, stdout=output, stderr=output, start_new_session=True
        )
        process.grpc_port = ports[2]
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _listens_on(process, ports[0]):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise MachineError(f"{name} did not start. See {log}.")
                time.sleep(0.3)
            yield process, ports[0]
        finally:
            members = tree(process)
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            for member in psutil.wait_procs(members, timeout=3)[1]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
