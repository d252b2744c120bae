import re
import signal
import socket
import subprocess
import sys
from itertools import takewhile

import numpy as np
import pytest
from PIL import Image

from quantrt.cli.demo.processes import request_json
from tests.commands import quantrt


def server_port(output):
    return int(re.search(r"Listening on http://127\.0\.0\.1:(\d+)", output)[1])


def assert_stopped(port):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port)).close()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with socket.socket() as deaf:  # A proxy that refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        done = quantrt("demo", cwd=folder, env={"http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""})
    return folder / "quantrt-demo", done.stdout


def test_it_runs_the_real_commands_shows_results_and_stops_its_server(first_run):
    out, shown = first_run
    assert re.findall(r"^\$ quantrt (\w+)", shown, re.MULTILINE) == ["inspect", "build", "build", "serve"]
    for shape in ("circle", "square", "triangle"):
        assert re.search(rf"^  {shape} +[01]\.\d\d  \[", shown, re.MULTILINE)
        assert re.search(rf"^  {shape} +\d+\.\d%", shown, re.MULTILINE)
    assert "total p95" in shown
    assert "in a browser: quantrt demo --keep" in shown
    scene = np.asarray(Image.open(out / "scene.jpg"), int)
    for name in ("detections.jpg", "segments.jpg"):
        changed = np.abs(np.asarray(Image.open(out / name)) - scene).max(axis=2) > 30
        assert 0.01 < changed.mean() < 0.5
    assert_stopped(server_port(shown))


def test_a_second_run_spares_the_users_files_and_keep_serves_until_ctrl_c(first_run):
    out, _ = first_run
    (out / "notes.txt").write_text("mine")
    command = [sys.executable, "-m", "quantrt", "demo", "--keep", "--out", out, "--backend", "onnxruntime"]
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        signal.signal(signal.SIGINT, previous)
        try:
            shown = "".join(takewhile(lambda line: "sample image" not in line, demo.stdout))
            port = server_port(shown)
            assert f"open http://127.0.0.1:{port}/ in a browser" in shown
            assert request_json(f"http://127.0.0.1:{port}", "/v2/health/ready") == {"ready": True}
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.terminate()
    assert_stopped(port)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "scene.jpg").write_text("mine")
    assert "left alone" in quantrt("demo", "--out", tmp_path, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_busy_port_is_reported_before_any_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in quantrt("demo", "--port", taken.getsockname()[1], cwd=tmp_path, status=2).stderr
    assert not any(tmp_path.iterdir())
