"""`--stop-delay`. It is an hour in the tests that must not see it end, so none depends on speed."""

import signal

import httpx
import pytest

from quantrt.cli.demo.processes import running_server
from tests.service.doubles import PATIENCE_S, ask, times, until

CPU = ("--port", 0, "--backend", "onnxruntime")


def test_after_sigterm_it_is_not_ready_but_serves_and_sends_its_clients_elsewhere(tmp_path):
    with (
        running_server(times(tmp_path / "m", 2), *CPU, "--stop-delay", 3600) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE_S) as client,
    ):
        try:
            before = client.get("/v2/health/ready")
            assert (before.status_code, before.headers.get("connection")) == (200, None)
            server.process.terminate()
            until(lambda: client.get("/v2/health/ready").status_code == 503)
            live = client.get("/v2/health/live")
            assert (live.status_code, live.headers["connection"]) == (200, "close")
            assert ask(client, "m") == [2, 4]
        finally:
            server.process.kill()


@pytest.mark.parametrize(("stop", "delay_s"), [(signal.SIGTERM, 0.1), (signal.SIGINT, 3600)])
def test_the_delay_ends_in_a_clean_exit_and_ctrl_c_skips_it(tmp_path, stop, delay_s):
    with running_server(times(tmp_path / "m", 2), *CPU, "--stop-delay", delay_s) as server:
        server.process.send_signal(stop)
        assert server.process.wait(PATIENCE_S) == 0
