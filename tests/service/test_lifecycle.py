"""`quantrt serve` as a process: its start, its settings and its signals."""

import json
import os
import signal
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest
import trustme
import typer.main

from quantrt.cli.app import app
from quantrt.cli.demo.processes import running_server
from tests.commands import quantrt
from tests.service.doubles import ask, edit_manifest, times, until

CPU = ("--port", 0, "--backend", "onnxruntime")
# Opening a model waits for a child, as it does while an engine is built.
SLOW_BUILD = """
import service.models.served
from quantrt.cli import main
from quantrt.runtime.children import run_module
waiting = ["import signal; signal.pause()"]
service.models.served.open_model = lambda *_, **__: run_module("timeit", waiting, timeout_s=600)
main()
"""


def test_liveness_is_green_during_a_build_and_a_stop_ends_the_builder(tmp_path):
    command = [sys.executable, "-c", SLOW_BUILD, "serve", times(tmp_path / "m", 2), *map(str, CPU)]
    command += ["--stop-delay", "3600"]  # No balancer knows a server that never was ready.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1].removesuffix("/v2/health/live")
            until(psutil.Process(server.pid).children)
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                statuses = [client.get(f"/v2/health/{probe}").status_code for probe in ("live", "ready")]
                assert (*statuses, ask(client, "m")) == (200, 503, 503)
            (builder,) = psutil.Process(server.pid).children()
        finally:
            server.terminate()
        assert (server.wait(60), builder.is_running()) == (0, False)


def test_settings_come_from_the_environment_tls_works_and_sighup_reloads(tmp_path, monkeypatch, capfd):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    times(tmp_path / "models/m/1", 1)
    for name, value in {
        "MODELS": tmp_path / "models",
        "TLS_CERT": tmp_path / "both.pem",
        "API_KEY": "k\n",
    }.items():
        monkeypatch.setenv(f"QUANTRT_{name}", str(value))

    with (
        running_server(*CPU) as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False) as client,
    ):
        assert (server.url[:6], ask(client, "m")) == ("https:", 401)
        client.headers["x-api-key"] = "k"
        times(tmp_path / "models/m/2", 2)
        assert ask(client, "m") == [1, 2]
        server.process.send_signal(signal.SIGHUP)
        logged = []
        until(lambda: logged.extend(capfd.readouterr().err.splitlines()) or logged)
        assert (json.loads(logged[0])["versions"], ask(client, "m")) == (["2"], [2, 4])


def test_every_flag_has_its_variable():
    flags = [each for each in typer.main.get_command(app).commands["serve"].params if each.name != "paths"]
    assert len(flags) > 20
    for flag in flags:
        assert flag.envvar == "QUANTRT_" + flag.opts[0][2:].upper().replace("-", "_")


def test_with_nothing_but_a_failed_bundle_serve_and_predict_exit_1(tmp_path):
    bundle = times(tmp_path / "m", 2)
    edit_manifest(bundle, accuracy={"verdict": "fail", "reason": "Its boxes differ."})
    assert "--allow-failed" in quantrt("serve", bundle, *CPU, status=1).stderr
    assert "--allow-failed" in quantrt("predict", bundle, os.devnull, status=1).stderr
    assert "not images" in quantrt("predict", bundle, os.devnull, "--allow-failed", *CPU[2:], status=2).stderr


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--tls-cert", "absent.pem"], {}, "Cannot use the certificate"),
        (["--cors-origin", "site.invalid"], {}, "is not an origin"),
        ([], {"QUANTRT_API_KEY": ""}, "API key is empty"),
    ],
)
def test_a_wrong_setting_stops_the_start(tmp_path, flags, env, cause):
    assert cause in quantrt("serve", times(tmp_path / "m", 2), *CPU, *flags, env=env, status=2).stderr
