"""The released names that have no successor still serve a request."""

import asyncio
import json
import subprocess
import sys

import pytest

from service import _released as old
from service.context import start_deadline
from service.routes.kserve.protocol import parse_request
from tests.service.doubles import tensor_request, times
from tests.service.images import JPEG, assert_finds_the_shapes


def reply_to(context, name, make_jobs):
    outcome = asyncio.run(old.dispatch(context, (name, None), make_jobs, lambda: asyncio.sleep(60)))
    return old.model_reply(outcome.answers[0], outcome)


def test_an_image_passes_through_the_old_types(client):
    context = client.server_context

    def send(name, parameters):
        served = context.repository.find(name)
        order = old.Order.of(served, old.task_of(served), parameters, context.settings)
        return reply_to(
            context, name, lambda _: order.jobs(old.unpack(JPEG, ""), start_deadline(context, None))
        )

    reply = json.loads(send("detector", old.DetectParameters()).body)
    assert_finds_the_shapes(old.DetectReply(**reply).model_dump())
    png = send("segmenter", old.SegmentParameters(format="png"))
    assert (png.media_type, png.body[1:4]) == ("image/png", b"PNG")


def test_tensors_pass_through_the_old_types_and_errors_keep_their_status(serve, tmp_path):
    client, repository = serve({"m": times(tmp_path / "m", 2)})
    context = client.server_context
    request = parse_request(json.dumps(tensor_request(1, 2)).encode(), None, [])
    reply = reply_to(
        context, "m", lambda served: [old.TensorJob(request, start_deadline(context, 60), 0, served)]
    )
    assert json.loads(reply.body)["outputs"][0]["data"] == [2, 4]
    with pytest.raises(old.Refusal) as raised:
        repository.find("absent")
    assert (raised.value.status, raised.value.headers) == (404, {})


def test_the_server_does_not_import_them():
    code = "import sys, service.server; sys.exit('service._released' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
