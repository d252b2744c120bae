"""`quantrt serve` as a process."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from quantrt.cli.demo.processes import request_json, running_server
from tests.commands import quantrt
from tests.service.images import JPEG, assert_finds_the_shapes


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_announces_itself_and_finishes_a_request_when_stopped(detector_bundle, tmp_path, capfd, stop):
    for version in ("9", "10"):
        shutil.copytree(detector_bundle, tmp_path / "shapes" / version)
    route = "/v1/models/shapes/detect"
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {len(JPEG)}\r\n\r\n"

    with running_server(tmp_path, "--port", 0, "--backend", "onnxruntime", "--threads", 1) as server:
        address = urlsplit(server.url).hostname, urlsplit(server.url).port
        with socket.create_connection(address, 60) as quitter:
            quitter.sendall(head.encode() + JPEG[:100])
        assert request_json(server.url, "/v1/models")["models"][0]["version"] == "10"
        with socket.create_connection(address, 60) as idle, socket.create_connection(address, 60) as busy:
            busy.sendall(head.encode())
            assert busy.recv(100).startswith(b"HTTP/1.1 100")
            server.process.send_signal(stop)
            assert idle.recv(1) == b""  # The server has begun to stop.
            busy.sendall(JPEG)
            with closing(HTTPResponse(busy)) as reply:
                reply.begin()
                assert_finds_the_shapes(json.load(reply))
        assert server.process.wait(60) == 0

    shown, errors = capfd.readouterr()
    assert address[0] == "127.0.0.1"
    assert f"curl --data-binary @image.jpg {server.url}{route}\n" in shown
    assert "shapes (version 10): detection, int8, ONNX Runtime" in shown and "on the CPU" in shown
    assert errors == ""


def test_a_busy_port_is_reported_before_any_model_is_opened(detector_bundle, tmp_path):
    damaged = shutil.copytree(detector_bundle, tmp_path / "damaged")
    (damaged / "model.onnx").write_bytes(b"")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on port {port}" in quantrt("serve", damaged, "--port", port, status=2).stderr
    assert "not the file that was built" in quantrt("serve", damaged, "--port", 0, status=2).stderr


def test_the_command_modules_import_nothing_heavy():
    code = "import sys, service.command, quantrt.cli.predict, quantrt.cli.demo.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "fastapi", "pydantic", "onnxruntime"} & set(loaded.split())
