"""Coverage-guided fuzzing of the v2 request parser. Any exception but InputError is a crash."""

import json
import sys
from contextlib import suppress

from quantrt.errors import InputError, MachineError
from quantrt.tensors import FREE, TensorSpec

INPUTS = [TensorSpec(name="x", dtype="float32", shape=(FREE, 2))]


def _seeds():
    binary = {"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}
    plain = {"name": "y", "datatype": "INT8", "shape": [2, 1], "data": [[1], [-2]]}
    flags = {"name": "z", "datatype": "BOOL", "shape": [8], "parameters": {"binary_data_size": 8}}
    rest = {
        "id": "7",
        "parameters": {"timeout": 5},
        "outputs": [{"name": "o", "parameters": {"classification": 2}}],
    }
    for inputs in ([binary], [binary, plain], [flags]):
        yield b"\0" + json.dumps({"inputs": inputs, **rest}).encode() + b"|" + bytes(8)
    yield b"\1" + json.dumps({"inputs": [plain | {"datatype": "FP16", "data": [0.5, 1e3]}]}).encode()
    yield b"\0|" + bytes(16)


def fuzz(work, seconds):
    """libFuzzer ends the process, with status 0 if it found nothing."""
    try:
        import atheris
    except ImportError as error:
        raise MachineError("Fuzzing needs atheris: pip install atheris") from error
    with atheris.instrument_imports(include=["service.routes.kserve.protocol"]):
        from service.routes.kserve.protocol import parse_request

    def one_input(data):
        # The first byte says whether the length header is right, absent, or the input's own text.
        head, _, tail = data[1:].partition(b"|")
        length = (str(len(head)), None, tail[-3:].decode("latin-1"))[sum(data[:1]) % 3]
        with suppress(InputError):
            parse_request(head + tail, length, INPUTS)

    corpus = work / "fuzz"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(_seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={work}/",
        "-seed=1",
        "-verbosity=0",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], one_input)
    atheris.Fuzz()
