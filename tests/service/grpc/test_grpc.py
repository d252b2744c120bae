"""KServe v2 over gRPC, through Triton's own client."""

import json
import queue
import socket
import struct
import threading

import numpy as np
import pytest
import trustme
from google.protobuf.message import DecodeError
from tritonclient.utils import InferenceServerException

from quantrt.errors import InputError
from tests.extras import needs_module
from tests.service.doubles import Gate, times, until

grpc, triton = needs_module("grpc"), needs_module("tritonclient.grpc")
messages, pb = needs_module("service.grpc.messages"), triton.service_pb2
INFER = "/inference.GRPCInferenceService/ModelInfer"
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@pytest.fixture
def start(serve, tmp_path):
    """Serves y = 2x as the model m. Returns Triton's client, the HTTP client and the model."""

    def start(client_options=None, **flags):
        times(tmp_path / "models/m/3", 2)
        http, repository = serve(tmp_path / "models", grpc_port=0, **flags)
        client = triton.InferenceServerClient(
            http.grpc.address, channel_args=NO_PROXY, **client_options or {}
        )
        clients.append(client)
        return client, http, repository.find("m")

    clients = []
    yield start
    for client in clients:
        client.close()


def x(*values, dtype=np.float32, name="x"):
    array = np.array(values or (1, 2), dtype).reshape(-1, 2)
    return [triton.InferInput(name, array.shape, triton.np_to_triton_dtype(dtype)).set_data_from_numpy(array)]


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return f"{caught.value.status().removeprefix('StatusCode.')}: {caught.value.message()}"


def stream_into_queue(client, **options):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result), **options)
    return lambda: answers.get(timeout=60)


def test_every_field_has_the_number_and_type_of_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (twin.number, twin.type, twin.is_repeated)
            for value in field.enum_type.values if field.enum_type else ():
                assert twin.enum_type.values_by_name[value.name].number == value.number
            if field.message_type:
                compare(field.message_type, twin.message_type)

    names = [name for name in messages._MESSAGES if name.endswith(("Request", "Response"))]
    assert len(names) == 23
    for name in names:
        compare(messages.message_class(name).DESCRIPTOR, getattr(pb, name).DESCRIPTOR)


def test_splitting_off_the_tensors_agrees_with_protobufs_parser():
    rng = np.random.default_rng(0)
    good = pb.ModelInferRequest(model_name="m", id="r", raw_input_contents=[b"", b"a" * 200, b"bc"])
    outcomes = set()
    for _ in range(2000):
        data = bytearray(good.SerializeToString())
        data[rng.choice([*range(12), -3, -4])] = rng.integers(256)
        try:
            rest, raw = messages.split_field(bytes(data), 7)
            found = pb.ModelInferRequest.FromString(rest)
        except DecodeError:
            outcomes.add("refused")
            continue
        found.raw_input_contents.extend(map(bytes, raw))
        assert found == pb.ModelInferRequest.FromString(bytes(data))
        outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_tensors_metadata_and_metrics_agree_with_rest(start):
    client, http, _ = start()
    many = np.arange(40_000)
    result = client.infer("m", x(*many), "3", request_id="r", compression_algorithm="gzip")
    np.testing.assert_array_equal(result.as_numpy("y").ravel(), 2 * many)
    assert (result.get_response().id, result.as_numpy("best").dtype) == ("r", np.int64)
    top = client.infer("m", x(1, 5), outputs=[triton.InferRequestedOutput("y", class_count=1)])
    assert (top.as_numpy("y").ravel().tolist(), top.as_numpy("best")) == ([b"10.000000:1"], None)

    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m")
    assert not client.is_model_ready("m", "4")
    assert client.get_server_metadata(as_json=True) == http.get("/v2").json()
    assert list(client.get_model_metadata("m").inputs[0].shape) == [-1, 2]
    config = client.get_model_config("m").config
    assert config.max_batch_size == http.get("/v2/models/m/config").json()["max_batch_size"]
    assert config.input[0].data_type == triton.model_config_pb2.TYPE_FP32
    assert client.get_inference_statistics("m").model_stats[0].inference_stats.success.count == 2
    assert 'quantrt_requests_total{model="m",status="200"} 2.0' in http.get("/metrics").text


def test_wrong_requests_say_why_and_are_counted(start):
    client, http, _ = start(max_body_mib=1)
    assert "NOT_FOUND: There is no model" in refusal(client.infer, "猫" * 9000, x())
    assert refusal(client.infer, "m", x(dtype=np.int32)).startswith("INVALID_ARGUMENT")
    assert "given twice" in refusal(client.infer, "m", x() + x())
    assert "model's own" in refusal(client.infer, "m", x(), outputs=[triton.InferRequestedOutput("z")])
    assert "needs 16 bytes" in refusal(client.infer, "m", [x()[0].set_shape([2, 2])])
    assert "Shared memory" in refusal(client.infer, "m", [x()[0].set_shared_memory("region", 8)])
    assert refusal(client.infer, "m", x(*range(300_000))).startswith("RESOURCE_EXHAUSTED")
    assert "PERMISSION_DENIED: Loading" in refusal(client.unload_model, "m")
    assert refusal(client.get_system_shared_memory_status).startswith("UNIMPLEMENTED")
    assert 'quantrt_requests_total{model="m",status="400"} 5.0' in http.get("/metrics").text
    assert http.server_context.bodies.held_bytes == 0


def test_typed_contents_work_and_damaged_messages_are_the_clients_fault(start):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [3, 4]}}
    good, rng = (
        pb.ModelInferRequest(model_name="m", inputs=[tensor]).SerializeToString(),
        np.random.default_rng(0),
    )
    with grpc.insecure_channel(start()[1].grpc.address, NO_PROXY) as channel:
        call = channel.unary_unary(INFER, response_deserializer=pb.ModelInferResponse.FromString)
        assert triton.InferResult(call(good)).as_numpy("y").tolist() == [[6, 8]]
        codes = set()
        for _ in range(150):
            damaged = bytearray(good)
            damaged[rng.integers(len(good))] = rng.integers(256)
            codes.add(call.future(bytes(damaged)).code().name)
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_a_stream_answers_in_order_and_outlives_an_error(start):
    client = start(max_queue=2)[0]
    answer = stream_into_queue(client)
    for index in range(30):
        client.async_stream_infer("m", x(index, 0, name="z" if index == 3 else "x"), request_id=str(index))
    for index in range(30):
        if index == 3:
            assert "'z'" in answer().message()
        else:
            result = answer()
            assert (result.get_response().id, result.as_numpy("y")[0, 0]) == (str(index), 2 * index)
    assert result.get_response().parameters["triton_final_response"].bool_param


def test_the_key_and_tls_apply_and_only_probes_are_open(start, tmp_path, capfd):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    trust = {"ssl": True, "root_certificates": str(tmp_path / "ca.pem")}
    client, *_ = start(trust, api_key="secret", tls_cert=tmp_path / "both.pem", access_log=True)
    assert client.is_server_ready()
    assert refusal(client.infer, "m", x(), headers={"x-api-key": "no"}).startswith("UNAUTHENTICATED")
    assert refusal(client.get_model_repository_index).startswith("UNAUTHENTICATED")
    assert "API key" in stream_into_queue(client)().message()
    headers = {"authorization": "Bearer secret", "x-request-id": "mine"}
    assert client.infer("m", x(), headers=headers).as_numpy("y").tolist() == [[2, 4]]
    logged = [json.loads(line) for line in capfd.readouterr().err.splitlines() if line.startswith("{")]
    assert [line["status"] for line in logged] == [200, 401, 401, 401, 200]
    assert logged[-1]["request_id"] == "mine"


def test_models_load_and_unload(start):
    client = start(allow_load=True)[0]
    client.unload_model("m")
    assert client.get_model_repository_index().models[0].state == "UNAVAILABLE"
    assert "cannot carry a config" in refusal(client.load_model, "m", config="{}")
    client.load_model("m")
    assert client.is_model_ready("m")


def test_the_queue_and_deadlines_are_those_of_rest(start, pool):
    client, http, served = start(max_queue=1, workers=1)
    with Gate(served) as gate:
        running = pool.submit(client.infer, "m", x())
        gate.await_call()
        assert "DEADLINE_EXCEEDED: No result within 20 ms" in refusal(client.infer, "m", x(), timeout=20_000)
        left = client.async_infer("m", x(), lambda result, error: None)
        until(lambda: served.queue_depth == 1)
        assert refusal(client.infer, "m", x()).startswith("RESOURCE_EXHAUSTED")
        assert http.post("/v2/models/m/infer").status_code == 429
        left.cancel()
        until(lambda: 'cause="client_gone",model="m"' in http.get("/metrics").text)
        assert served.queue_depth == 0
    assert running.result().as_numpy("y").tolist() == [[2, 4]]


def test_slow_uploads_and_surplus_streams_are_refused(start, monkeypatch):
    client, http, _ = start(upload_timeout=0.5)
    done = threading.Event()
    with grpc.insecure_channel(http.grpc.address, NO_PROXY) as channel:
        stalled = channel.stream_unary(INFER).future(iter(done.wait, True))
        assert "did not arrive" in stalled.details()
        done.set()
    monkeypatch.setattr("service.grpc.server.MAX_STREAMS", 0)
    assert "streams open already" in stream_into_queue(client)().message()


def test_a_call_that_has_not_been_read_may_send_only_64_kib(start):
    _, http, _ = start()
    settings_frame, initial_window_size = 4, 4  # RFC 9113, sections 6.5 and 6.5.2.
    with socket.create_connection(("127.0.0.1", http.grpc.port), 60) as connection:
        connection.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, settings_frame, 0, 0, 0, 0, 0])
        )
        header = connection.recv(9, socket.MSG_WAITALL)
        payload = connection.recv(int.from_bytes(header[:3], "big"), socket.MSG_WAITALL)
    assert header[3] == settings_frame
    assert dict(struct.iter_unpack("!HI", payload)).get(initial_window_size, 65535) <= 65536


def test_unread_replies_hold_back_new_calls_until_they_are_read(start):
    client, http, _ = start(max_body_mib=1)
    tensor = {"name": "x", "datatype": "FP32", "shape": [125_000, 2]}
    request = pb.ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=[bytes(1_000_000)])
    # Taken for a stream, a reply is not read until it is asked for.
    lazy = [*NO_PROXY, ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(http.grpc.address, lazy) as channel:
        calls = []
        for _ in range(5):  # Each reply has 2 MB.
            calls.append(channel.unary_stream(INFER)(request.SerializeToString()))
            until(lambda: len(http.grpc._unsent) == len(calls))
        assert "RESOURCE_EXHAUSTED: Too many replies" in refusal(client.infer, "m", x())
        http.grpc._unsent.update({key: (size, at - 30) for key, (size, at) in http.grpc._unsent.items()})
        assert client.infer("m", x()).as_numpy("y").size  # A stalled client blocks others only for a while.
        calls.pop().cancel()
        assert all(len(next(call)) > 1_000_000 for call in calls)
        until(lambda: not http.grpc._unsent)
    assert client.infer("m", x()).as_numpy("y").tolist() == [[2, 4]]


def test_a_stop_finishes_open_calls_and_then_ends_streams(start, pool):
    client, http, served = start(drain_timeout=3600, workers=2)
    answer = stream_into_queue(client)
    with Gate(served) as gate:
        client.async_stream_infer("m", x())
        gate.await_call()
        unary = pool.submit(client.infer, "m", x())
        until(lambda: served.scheduler._active == 2)
        stopped = pool.submit(http.stop_server)
        until(http.grpc._stopping.is_set)
    assert answer().as_numpy("y").tolist() == unary.result().as_numpy("y").tolist() == [[2, 4]]
    assert "stopping" in answer().message()
    stopped.result(60)


def test_a_port_in_use_is_named(start, serve, tmp_path):
    port = start()[1].grpc.port
    with pytest.raises(InputError, match="choose another --grpc-port"):
        serve(tmp_path / "models", grpc_port=port)
