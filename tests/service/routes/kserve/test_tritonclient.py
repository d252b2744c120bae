"""KServe v2 through Triton's own client."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import quantrt
from tests.service.doubles import times

X = np.float32([[1, 5], [3, -2], [0.25, 0.5]])


@pytest.fixture
def connect(serve):
    clients = []

    def connect(bundles, **flags):
        clients.append(triton.InferenceServerClient(f"127.0.0.1:{serve(bundles, **flags)[0].base_url.port}"))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect, tmp_path):
    times(tmp_path / "m/1", 1)
    times(tmp_path / "m/2", 2)
    return connect(tmp_path, allow_load=True)


def inputs(array=X, name="x", datatype="FP32", binary=True):
    return [triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary)]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tensors_go_both_ways_as_bytes_or_json(client, binary_in, compression):
    mixed = [triton.InferRequestedOutput("best", binary_data=False), triton.InferRequestedOutput("y")]
    for outputs in (None, mixed):
        result = client.infer(
            "m",
            inputs(binary=binary_in),
            outputs=outputs,
            request_id="7",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        np.testing.assert_array_equal(result.as_numpy("y"), 2 * X, strict=True)
        np.testing.assert_array_equal(result.as_numpy("best"), np.int64([1, 0, 1]), strict=True)
        assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "2")


def test_an_image_model_takes_the_tensors_of_its_onnx_file(connect, detector_bundle):
    client, images = (
        connect({"d": detector_bundle}),
        np.random.default_rng(0).random((1, 3, 128, 128), np.float32),
    )
    with quantrt.load(detector_bundle, backend="onnxruntime", threads=1) as model:
        wanted = model.run({"images": images})
    result = client.async_infer("d", inputs(images, "images"), model_version="1").get_result()
    for name, values in wanted.items():
        np.testing.assert_array_equal(result.as_numpy(name), values)
    config = client.get_model_config("d")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [1, 3, 128, 128])


@pytest.mark.parametrize("binary", [True, False])
def test_the_classification_extension(client, binary):
    top = triton.InferRequestedOutput("y", binary, class_count=1)
    found = client.infer("m", inputs(), outputs=[top]).as_numpy("y").astype(bytes).tolist()
    assert found == [[b"10.000000:1"], [b"6.000000:0"], [b"1.000000:1"]]


def test_metadata_config_and_statistics(client):
    client.infer("m", inputs())
    config, (stats,) = client.get_model_config("m"), client.get_inference_statistics("m", "2")["model_stats"]

    assert client.is_server_live() and client.is_server_ready()
    assert [client.is_model_ready(*each) for each in (("m",), ("m", "2"), ("m", "1"), ("n",))] == [1, 1, 0, 0]
    assert "statistics" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("m")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [2])
    assert config["output"][1]["data_type"] == "TYPE_INT64"
    assert (stats["inference_count"], stats["execution_count"], stats["batch_stats"][0]["batch_size"]) == (
        3,
        1,
        3,
    )
    for phase in ("success", "queue", "compute_input", "compute_infer", "compute_output"):
        assert stats["inference_stats"][phase]["count"] == 1
    assert client.get_inference_statistics()["model_stats"] == [stats]


def test_the_repository_routes(client):
    def states():
        return [(each["version"], each["state"]) for each in client.get_model_repository_index()]

    assert states() == [("1", "UNAVAILABLE"), ("2", "READY")]
    client.unload_model("m")
    assert (states()[1], client.is_model_ready("m")) == (("2", "UNAVAILABLE"), False)
    client.load_model("m")
    assert client.infer("m", inputs()).as_numpy("y")[0, 1] == 10


def test_errors_reach_the_client_as_text(client):
    shared = triton.InferInput("x", [1, 2], "FP32").set_shared_memory("region", 8)
    for message, call in {
        "no model 'n'": lambda: client.infer("n", inputs()),
        "no version '7'": lambda: client.infer("m", inputs(), model_version="7"),
        "takes 'x' float32": lambda: client.infer("m", inputs(X.astype(np.float16), datatype="FP16")),
        r"given float32 \[2, 3\]": lambda: client.infer("m", inputs(X.T)),
        "own: y, best": lambda: client.infer("m", inputs(), outputs=[triton.InferRequestedOutput("z")]),
        "Shared memory is not supported": lambda: client.infer("m", [shared]),
        "cannot carry a config": lambda: client.load_model("m", config="{}"),
    }.items():
        with pytest.raises(InferenceServerException, match=message):
            call()
