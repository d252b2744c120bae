import gzip
import json
import random
from contextlib import suppress

import numpy as np
import pytest

from quantrt.errors import InputError
from quantrt.tensors import FREE, TensorSpec
from service.routes.kserve.protocol import DATATYPES, parse_request
from tests.service.doubles import times

INPUTS = [TensorSpec(name="x", dtype="float32", shape=(FREE, 2))]


def parse(*tensors, tail=b""):
    head = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2]} | one for one in tensors]})
    return parse_request(head.encode() + tail, str(len(head)), INPUTS).feeds


def binary(size, **more):
    return {"parameters": {"binary_data_size": size}, **more}


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_type_is_read_as_bytes_and_as_flat_or_nested_json(datatype):
    array = np.array([[0, 1, 1], [100, 0, 7]]).astype(DATATYPES[datatype])
    same = {"datatype": datatype, "shape": [2, 3]}
    feeds = parse(
        binary(array.nbytes, name="a", **same),
        {"name": "b", "data": array.tolist(), **same},
        binary(array.nbytes, name="c", **same),
        {"name": "d", "data": array[::-1].ravel().tolist(), **same},
        tail=array.tobytes() + array[::-1].tobytes(),
    )
    for name, wanted in zip("abcd", (array, array, array[::-1], array[::-1]), strict=True):
        np.testing.assert_array_equal(feeds[name], wanted, strict=True)


def test_a_body_with_no_json_is_the_only_input():
    assert parse_request(np.float32([1, 2, 3, 4]).tobytes(), "0", INPUTS).feeds["x"].tolist() == [
        [1, 2],
        [3, 4],
    ]


@pytest.mark.parametrize(
    ("tensor", "tail", "cause"),
    [
        (binary(8), bytes(7), "needs 8 bytes"),
        (binary(8), bytes(9), "1 bytes follow"),
        (binary(-8), bytes(8), "binary_data_size' is wrong"),
        (binary(8, shape=[2**30] * 16), bytes(8), "but declares 8"),
        (binary(8, shape=[-1, 2]), bytes(8), "shape.0' is wrong"),
        (binary(0, shape=[0]), b"", "empty shape"),
        (binary(8, data=[1, 2]), bytes(8), "either data or"),
        ({"data": [1]}, b"", "has 1 values"),
        ({"data": [1, [2]]}, b"", "evenly nested"),
        ({"data": ["1", "2"]}, b"", "fit float32"),
        ({"data": [1, None]}, b"", "fit float32"),
        ({"data": [1, 1e300]}, b"", "fit float32"),
        ({"data": [1, 256], "datatype": "UINT8"}, b"", "fit uint8"),
        ({"data": [1, 1.5], "datatype": "INT32"}, b"", "fit int32"),
        ({"data": ["a", "b"], "datatype": "BYTES"}, b"", "Use one of"),
    ],
)
def test_a_malformed_tensor_names_its_fault(tensor, tail, cause):
    with pytest.raises(InputError, match=cause):
        parse(tensor, tail=tail)


def test_any_value_in_any_field_gives_tensors_or_an_input_error():
    rng, survived = random.Random(0), 0
    deep = json.loads("[" * 200 + "]" * 200)
    odd = [None, True, -1, 0, 8, 2**70, 0.5, "", "INT8", [], [2], [1, 2], [[1], [2]], {}, {"a": 1}, deep]
    for _ in range(3000):
        tensor = rng.choice([binary(8), {"data": [1, 2]}])
        tensor |= rng.choice(
            [binary(rng.choice(odd)), {rng.choice(["name", "datatype", "shape", "data"]): rng.choice(odd)}]
        )
        with suppress(InputError):
            survived += len(parse(tensor, tail=bytes(rng.choice([0, 8]))))
        with pytest.raises(InputError):
            parse_request(
                rng.randbytes(rng.randrange(8)), rng.choice([None, "0", "3", "-1", "²", "9" * 5000]), INPUTS
            )
    assert 0 < survived < 3000


def test_a_compressed_body_is_held_to_the_same_limit(serve, tmp_path):
    client, _ = serve({"m": times(tmp_path / "m", 2)}, max_body_mib=1)
    for body, status in (
        (gzip.compress(bytes(2 << 20)), 413),
        (gzip.compress(b"{}")[:-4], 400),
        (b"{}", 400),
    ):
        assert (
            client.post("/v2/models/m/infer", content=body, headers={"content-encoding": "gzip"}).status_code
            == status
        )


def test_a_deeply_nested_value_is_an_input_error():
    with pytest.raises(InputError, match="The request is invalid"):
        parse_request(b'{"inputs": [%s]}' % (b"[" * 1015 + b"]" * 1015), None, [])
