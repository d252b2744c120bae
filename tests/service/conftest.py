from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from quantrt.options import BackendChoice
from service.context import open_context
from service.http.connections import listen
from service.models.discovery import BundleLocation, find_bundles
from service.server import open_grpc, serving
from service.settings import ServerSettings


@pytest.fixture
def serve():
    """Serve {name: bundle} or a folder from a thread of this process. Returns a client and the repository."""

    def serve(bundles, port=0, **flags):
        if isinstance(bundles, dict):
            paths, found = [], {name: [BundleLocation(name, None, path)] for name, path in bundles.items()}
        else:
            paths, found = [bundles], find_bundles([bundles])
        settings = ServerSettings(paths, backend=BackendChoice.ONNXRUNTIME, threads=1, **flags)
        context = stack.enter_context(open_context(settings, stack.enter_context(ThreadPoolExecutor(1))))
        context.repository.start(found)
        running = stack.enter_context(ExitStack())
        listener = running.enter_context(listen("127.0.0.1", port))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        grpc = open_grpc(context, listener)
        running.enter_context(serving(context, listener, grpc))
        client = httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60)
        client.server_context, client.grpc, client.stop_server = context, grpc, running.close
        return stack.enter_context(client), context.repository

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def client(serve, detector_bundle, segmenter_bundle):
    return serve({"detector": detector_bundle, "segmenter": segmenter_bundle})[0]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Models run on one lane of their own, and take batches of four."""
    monkeypatch.setattr("quantrt.runtime.cpu.CpuBackend.on_cpu", False)
    monkeypatch.setattr("quantrt.runtime.model.Model.concurrency", 1)
    monkeypatch.setattr("quantrt.runtime.model.Model.max_batch", 4)
