"""The GitHub action and the GitLab template: their real scripts, and their linters."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
import yaml

from quantrt.cli.app import app
from tests.doubles.machines import require_rtx
from tests.engine_builder.ci.jobs import MODEL, ROOT, TOO_STRICT, junit_cases, tool

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
(JOB_STEP,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "job")
GITLAB = ROOT / ".gitlab/quantrt.yml"
GOOD = {"model": MODEL, "config": "my spec.toml", "calib": "my pictures", "effort": "fast"}


def run(command, env=None, cwd=None):
    return subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


@pytest.fixture
def action(project):
    """Runs the step as GitHub's runner does. An input that is not given is an empty string."""
    temp = project.with_name("runner temp")
    temp.mkdir()

    def step(given):
        inputs = {name: entry.get("default", "") for name, entry in ACTION["inputs"].items()}
        inputs |= {"command": tool("quantrt"), **given}
        env = {
            name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", text)[1]]
            for name, text in JOB_STEP["env"].items()
        }
        script, output, summary = (Path(tempfile.mkdtemp(dir=temp), name) for name in "abc")
        script.write_text(JOB_STEP["run"])
        summary.touch()
        env |= {"GITHUB_ACTION_PATH": ROOT, "RUNNER_TEMP": temp}
        env |= {"GITHUB_OUTPUT": output, "GITHUB_STEP_SUMMARY": summary}
        done = run(["bash", "--noprofile", "--norc", "-eo", "pipefail", script], env)
        return SimpleNamespace(
            status=done.returncode,
            log=done.stdout,
            summary=summary.read_text(encoding="utf-8"),
            outputs=dict(line.split("=", 1) for line in output.read_text().splitlines()),
        )

    return step


def test_the_action_passes_a_good_model_with_a_real_engine_and_then_hits_its_cache(action):
    require_rtx()
    first, second = (action(GOOD | {"engine": "rtx"}) for _ in range(2))

    assert (first.status, second.status) == (0, 0), first.log + second.log
    assert (first.outputs["result"], first.outputs["cache-hit"], first.outputs["save"]) == (
        "pass",
        "false",
        "true",
    )
    assert second.outputs["cache-hit"] == "true" and "save" not in second.outputs
    assert Path(second.outputs["bundle"], "model.onnx").is_file()
    assert junit_cases(second.outputs["junit"])["engine"] == "system-out"
    assert "| engine | pass | TensorRT-RTX" in second.summary


def test_the_action_fails_a_model_that_misses_its_gate_and_still_reports(action):
    done = action(GOOD | {"threshold": f"top1_agreement=0.5\n{TOO_STRICT}\n", "engine": "none"})

    assert (done.status, done.outputs["result"]) == (1, "fail"), done.log
    assert "bundle" not in done.outputs and Path(done.outputs["folder"], "bundle/report.html").is_file()
    assert junit_cases(done.outputs["junit"])["gate"] == "failure"
    assert "| gate | FAIL |" in done.summary


@pytest.mark.parametrize("name", ["model", "target"])
def test_an_input_is_never_run_and_never_becomes_a_command_or_an_output(action, name):
    done = action(GOOD | {name: '--help $(touch ran) `touch ran`"; touch ran\n::error::text\nresult=pass'})
    opening, *between, closing = done.log.splitlines()

    assert (done.status, done.outputs["result"]) == (2, "error"), done.log
    assert not Path("ran").exists()
    token = re.fullmatch("::stop-commands::([0-9a-f]{32})", opening)[1]
    assert closing == f"::{token}::" and "::error::text" in "".join(between)


def test_no_script_holds_an_expression_and_every_flag_is_an_input():
    flags = {one.envvar for one in typer.main.get_command(app).commands["ci"].params if one.envvar}

    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
    assert set(JOB_STEP["env"]) - {"COMMAND"} == flags - {"QUANTRT_CI_OUT", "QUANTRT_CI_CACHE_DIR"}
    for variable, text in JOB_STEP["env"].items():
        assert text == f"${{{{ inputs.{variable.removeprefix('QUANTRT_CI_').lower().replace('_', '-')} }}}}"


def test_actionlint_passes_the_workflow_and_the_actions_steps(tmp_path):
    """actionlint reads only workflows, so the action's steps are put into one."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: entry["value"] for name, entry in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    wrapped = tmp_path / "action.yml"
    wrapped.write_text(yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}))
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    done = run([tool("actionlint"), "-shellcheck", tool("shellcheck"), *workflows, wrapped], cwd=ROOT)

    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("schema", "file"), [("github-actions", ROOT / "action.yml"), ("gitlab-ci", GITLAB)])
def test_each_template_fits_its_schema(schema, file):
    done = run([tool("check-jsonschema"), "--builtin-schema", f"vendor.{schema}", file])

    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("threshold", "status"), [("", 0), (TOO_STRICT, 1)])
def test_the_gitlab_script_leaves_what_the_template_collects(project, threshold, status):
    job = yaml.safe_load(GITLAB.read_text())[".quantrt"]
    given = GOOD | {"engine": "none", "threshold": threshold}
    env = job["variables"] | {f"QUANTRT_CI_{name.upper()}": value for name, value in given.items()}
    done = run(["sh", "-ec", "\n".join(job["script"])], env | {"QUANTRT_COMMAND": tool("quantrt")})

    assert done.returncode == status, done.stdout
    for path in (job["artifacts"]["reports"]["junit"], *job["artifacts"]["paths"], *job["cache"]["paths"]):
        assert Path(re.sub(r"\$(\w+)", lambda found: env[found[1]], path)).exists()
