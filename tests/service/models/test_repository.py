"""Versions, reloads and broken bundles."""

import shutil

import pytest

from tests.service.doubles import Gate, ask, edit_manifest, tensor_request, times, until

FAILED = {"verdict": "fail", "reason": "Its boxes differ."}


def change(client, verb, name="m", **options):
    return client.post(f"/v2/repository/models/{name}/{verb}", **options)


def test_the_newest_versions_are_served_and_the_newest_is_the_default(serve, tmp_path):
    for version in (1, 9, 10):
        times(tmp_path / "m" / str(version), version)
    client, _ = serve(tmp_path, versions=2)
    answers = [ask(client, path) for path in ("m", "m/versions/10", "m/versions/9", "m/versions/1")]
    assert answers == [[10, 20], [10, 20], [9, 18], 404]
    listed = client.get("/v1/models").json()["models"]
    assert [(each["version"], each["default"]) for each in listed] == [("10", True), ("9", False)]


def test_a_reload_lets_the_old_version_answer_what_it_accepted_and_then_closes_it(serve, pool, tmp_path):
    times(tmp_path / "m/1", 1)
    client, repository = serve(tmp_path, allow_load=True, workers=2)
    old = repository.find("m")
    times(tmp_path / "m/2", 2)
    with Gate(old) as gate:
        held = pool.submit(ask, client, "m")
        gate.await_call()
        reload = pool.submit(change, client, "load")
        until(lambda: repository.find("m") is not old)
        assert (ask(client, "m"), reload.done()) == ([2, 4], False)
    assert (held.result(), reload.result().status_code) == ([1, 2], 200)
    with pytest.raises(Exception, match="closed"):
        old.model.run(gate.feeds[0])


def test_no_request_fails_or_gets_anothers_answer_during_reloads(serve, pool, tmp_path):
    times(tmp_path / "m", 3)
    client, _ = serve(tmp_path, allow_load=True)
    asked = [
        pool.submit(ask, client, "m", index, 1) if index % 10 else pool.submit(change, client, "load")
        for index in range(200)
    ]
    for index, reply in enumerate(asked):
        assert reply.result() == [3 * index, 3] if index % 10 else reply.result().status_code == 200


@pytest.mark.parametrize("fault", ["not the file that was built", "failed its accuracy gate"])
def test_a_bad_new_version_leaves_the_old_one_serving(serve, tmp_path, fault):
    times(tmp_path / "m/1", 1)
    client, _ = serve(tmp_path, allow_load=True)
    new = times(tmp_path / "m/2", 2)
    edit_manifest(new, **({"accuracy": FAILED} if "gate" in fault else {"model_sha256": ""}))
    reply = change(client, "load")
    assert (reply.status_code, fault in reply.json()["error"]) == (400, True)
    assert (ask(client, "m"), client.get("/v2/health/ready").status_code) == ([1, 2], 200)
    assert fault in client.get("/v1/models").json()["faults"][0]["reason"]


@pytest.mark.parametrize("allow_failed", [False, True])
def test_a_broken_or_failed_model_leaves_the_others_up(serve, tmp_path, allow_failed):
    times(tmp_path / "good", 2)
    (times(tmp_path / "broken", 2) / "model.onnx").write_bytes(b"")
    edit_manifest(times(tmp_path / "failed", 2), accuracy=FAILED)
    client, _ = serve(tmp_path, allow_failed=allow_failed)
    broken = client.post("/v2/models/broken/infer", json=tensor_request(1, 2))
    verdicts = {each["name"]: each["verdict"] for each in client.get("/v1/models").json()["models"]}

    assert (broken.status_code, "retry-after" in broken.headers) == (503, True)
    assert (ask(client, "good"), ask(client, "failed")) == ([2, 4], [2, 4] if allow_failed else 503)
    assert verdicts == {"good": "unverified"} | ({"failed": "fail"} if allow_failed else {})


def test_load_and_unload_are_off_unless_enabled(serve, tmp_path):
    times(tmp_path / "m", 2)
    client, _ = serve(tmp_path)
    assert [change(client, verb).status_code for verb in ("load", "unload")] == [403, 403]
    assert ask(client, "m") == [2, 4]


def test_a_load_never_leaves_the_repository(serve, tmp_path):
    times(tmp_path / "models/m", 2)
    times(tmp_path / "models/.hidden", 2)
    outside = times(tmp_path / "outside", 2)
    client, repository = serve(tmp_path / "models", allow_load=True)
    for name in (
        "..%2Foutside",
        "%2E%2E",
        ".hidden",
        "..%5Coutside",
        str(outside).replace("/", "%2F"),
        "m%00",
    ):
        assert change(client, "load", name).status_code == 404, name
    assert change(client, "load", json={"parameters": {"file:1/model.onnx": "AAAA"}}).status_code == 400
    assert [each.name for each in repository] == ["m"]


def test_a_refresh_follows_the_disk_but_leaves_unloaded_what_was_unloaded(serve, tmp_path):
    for name in ("gone", "kept", "off"):
        times(tmp_path / name, 1)
    client, repository = serve(tmp_path, allow_load=True)
    change(client, "unload", "off")
    shutil.rmtree(tmp_path / "gone")
    times(tmp_path / "new", 2)
    repository.refresh()
    assert [ask(client, name) for name in ("gone", "kept", "off", "new")] == [404, [1, 2], 404, [2, 4]]


@pytest.mark.parametrize("versions", [["1"], ["1", "2"]])
def test_a_version_that_loses_its_manifest_keeps_serving_and_is_listed(versions, serve, tmp_path):
    for version in versions:
        times(tmp_path / "m" / version, int(version))
    client, repository = serve(tmp_path)
    before = ask(client, "m")
    (tmp_path / "m" / versions[-1] / "manifest.json").unlink()
    repository.refresh()
    assert ask(client, "m") == before
    assert "it has no manifest.json" in client.get("/v1/models").text


def test_a_device_that_failed_for_good_fails_the_probes(serve, tmp_path, monkeypatch):
    client, repository = serve({"m": times(tmp_path / "m", 2)})
    monkeypatch.setattr(type(repository.find("m").model.backend), "healthy", False)
    assert [client.get(f"/v2/health/{probe}").status_code for probe in ("live", "ready")] == [503, 503]
    assert ask(client, "m") == 503
