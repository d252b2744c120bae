"""Each workload's request in each server's encoding, and the check of its reply."""

import base64
import io
import json

import cv2
import numpy as np
from PIL import Image

from quantrt.errors import MachineError
from serving_harness.fixtures import OBJECTS

LENGTH = "Inference-Header-Content-Length"
_BOUNDARY = "7d1f0c5e9b2a4c68a3e1f5b7d9c0e2a4"


def form(*images):
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="photo.jpg"\r\n'
    parts = [f"{head}Content-Type: image/jpeg\r\n\r\n".encode() + each + b"\r\n" for each in images]
    body = b"".join(parts) + f"--{_BOUNDARY}--\r\n".encode()
    return body, {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}


def binary_v2(array, datatype, output):
    tensor = {"name": "images", "datatype": datatype, "shape": array.shape}
    tensor["parameters"] = {"binary_data_size": array.nbytes}
    outputs = [{"name": output, "parameters": {"binary_data": True}}]
    head = json.dumps({"inputs": [tensor], "outputs": outputs}).encode()
    return head + array.tobytes(), {"Content-Type": "application/octet-stream", LENGTH: str(len(head))}


def nv12(rgb):
    """Return a raw frame's query and body."""
    luma, chroma = np.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420), [len(rgb)])
    return f"raw=nv12&width={rgb.shape[1]}&height={len(rgb)}", luma.tobytes() + chroma.reshape(
        2, -1
    ).T.tobytes()


def grpc_request(model, array):
    """Return a serialized ModelInferRequest for the FP32 input `images`."""
    from tritonclient.grpc.service_pb2 import ModelInferRequest

    tensor = {"name": "images", "datatype": "FP32", "shape": array.shape}
    return ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[array.tobytes()]
    ).SerializeToString()


def build_request(workload, encoding, jpeg):
    """Return the body and the headers."""
    if encoding == "raw":
        return jpeg, {"Content-Type": "image/jpeg"}
    if encoding == "multipart":
        return form(jpeg)
    if encoding == "v2json":
        tensor = {
            "name": "images",
            "datatype": "BYTES",
            "shape": [1],
            "data": [base64.b64encode(jpeg).decode()],
        }
        return json.dumps({"inputs": [tensor]}).encode(), {"Content-Type": "application/json"}
    if workload != "tensor":
        return binary_v2(np.frombuffer(jpeg, np.uint8), "UINT8", "output0")
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB").resize((640, 640)), np.float32) / 255
    return binary_v2(pixels.transpose(2, 0, 1)[None], "FP32", "output0")


def check_reply(workload, encoding, headers, body, jpeg, work):
    """A server whose answer is wrong is not timed."""
    if encoding == "v2":
        body = body[int(headers[LENGTH]) :]
    elif encoding == "v2json":
        (text,) = json.loads(body)["outputs"][0]["data"]
        body = base64.b64decode(text) if workload == "segment" else text
    if workload == "detect":
        right = len(json.loads(body)["detections"]) == OBJECTS
    elif workload == "segment":
        size, found = Image.open(io.BytesIO(jpeg)).size, Image.open(io.BytesIO(body))
        labels = Image.fromarray(np.load(work / "models/expected_labels.npy"))
        wanted = np.asarray(labels.resize(size, Image.Resampling.NEAREST))
        right = (found.format, found.size) == ("PNG", size) and (np.asarray(found) == wanted).mean() > 0.99
    else:
        values = np.frombuffer(body, np.float32)
        right = values.size == 84 * 8400 and (values.reshape(84, -1)[4:] > 0.25).sum() == 10 * OBJECTS
    if not right:
        raise MachineError(f"The answer for {workload} is wrong.")
