"""The images' files, as far as they can be tried without a container engine."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tomli
import trustme

from quantrt.runtime.tensorrt.engines import engine_folder
from tests.deploy.files import DOCKER, IMAGES, ROOT, final_stage, image_variables, serve_flags
from tests.service.doubles import times


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_serves_on_its_own_backend_and_keeps_engines_in_its_volume(image, monkeypatch):
    stage, variables = final_stage(image), image_variables(image)
    flags = serve_flags(variables)
    monkeypatch.setenv("XDG_CACHE_HOME", variables["XDG_CACHE_HOME"])

    assert json.loads(stage["ENTRYPOINT"]) + json.loads(stage["CMD"]) == ["quantrt", "serve"]
    assert flags["backend"] == ("onnxruntime" if image == "cpu" else "tensorrt")
    assert (flags["host"], f"{flags['port']} {flags['grpc_port']}") == ("0.0.0.0", stage["EXPOSE"])
    assert engine_folder(flags["engine_dir"]).is_relative_to(stage["VOLUME"])
    assert int(stage["USER"]) > 0
    assert f"--uid {stage['USER']} " in (DOCKER / "add-user.sh").read_text()
    assert "healthcheck.py" in stage["HEALTHCHECK"]


def test_the_build_context_has_all_that_the_images_need():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", project["project"]["readme"]}
    needed |= set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    for image in IMAGES:
        lines = (DOCKER / f"Dockerfile.{image}").read_text().splitlines()
        words = [word for line in lines if line.startswith(("COPY", "RUN")) for word in line.split()]
        needed |= {word for word in words if word.startswith("docker/")}
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert needed <= kept
    assert all((ROOT / path).exists() for path in kept)


def test_a_gpu_image_refuses_a_base_without_tensorrt(tmp_path):
    # With nothing else on PATH, a script that went on could change nothing.
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    python.chmod(0o755)
    command = [shutil.which("sh"), DOCKER / "install.sh", "gpu"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "has no TensorRT" in done.stderr) == (1, True)


def health_check(**variables):
    done = subprocess.run(
        [sys.executable, "-I", DOCKER / "healthcheck.py"],
        env=os.environ | {f"QUANTRT_{name}": str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=60,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize("tls", [False, True])
def test_the_health_check_follows_readiness_behind_a_key_and_tls(serve, tmp_path, tls):
    pem = tmp_path / "both.pem"
    trustme.CA().issue_cert("public.invalid").private_key_and_cert_chain_pem.write_to_path(pem)
    client, _ = serve({"m": times(tmp_path / "m", 2)}, api_key="k", tls_cert=pem if tls else None)
    address = {"HOST": "0.0.0.0", "PORT": client.base_url.port}

    assert health_check(**address, TLS_CERT=pem if tls else "") == (0, "")
    status, message = health_check(**address, TLS_CERT="" if tls else pem)
    assert (status, message[:9]) == (1, "No answer")
    client.server_context.stopping.set()
    status, message = health_check(**address, TLS_CERT=pem if tls else "")
    assert (status, "503" in message) == (1, True)
