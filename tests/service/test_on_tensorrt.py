"""The server on a fake TensorRT, over real pycuda and the CUDA double."""

import os

import httpx
import numpy as np

from quantrt.cli.demo.processes import running_server
from tests.doubles.machines import pretend_gpu, require_pycuda
from tests.service.images import JPEG, assert_finds_the_shapes


def test_missing_engines_are_built_and_a_reload_leaves_nothing_held(
    detector_bundle, tmp_path, monkeypatch, pool, capfd
):
    require_pycuda()
    for name, value in pretend_gpu(tmp_path, "10.3").items():
        monkeypatch.setenv(name, value)
    # A child gets this process's sys.path, in place of its PYTHONPATH.
    monkeypatch.syspath_prepend(os.environ["PYTHONPATH"].split(os.pathsep)[0])
    tensor = {
        "name": "images",
        "datatype": "FP32",
        "shape": [1, 3, 128, 128],
        "data": np.zeros(3 * 128**2).tolist(),
    }

    with (
        running_server(detector_bundle, "--port", 0, "--allow-load", "--request-timeout", 600) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=600) as client,
    ):
        tensors = pool.submit(client.post, "/v2/models/detector/infer", json={"inputs": [tensor]})
        images = [pool.submit(client.post, "/v1/models/detector/detect", content=JPEG) for _ in range(12)]
        assert [each["name"] for each in tensors.result().json()["outputs"]] == ["coarse", "fine"]
        assert client.post("/v2/repository/models/detector/load").status_code == 200
        for reply in [
            *(each.result() for each in images),
            client.post("/v1/models/detector/detect", content=JPEG),
        ]:
            assert reply.json()["backend"] == "tensorrt"
            assert_finds_the_shapes(reply.json())

    assert server.process.returncode == 0
    errors = capfd.readouterr().err.lower()
    assert not any(word in errors for word in ("traceback", "pycuda", "leaked"))
