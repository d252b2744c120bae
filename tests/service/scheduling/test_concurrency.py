from concurrent.futures import ThreadPoolExecutor

from quantrt.vision.draw import to_jpeg
from tests.service.images import scene_with


def test_concurrent_requests_each_get_their_own_answer(client):
    images = [to_jpeg(scene_with(2, seed, (300 + seed, 400)).rgb) for seed in range(8)]
    jobs = [(route, image) for route in ("detector/detect", "segmenter/segment") for image in images]

    def ask(job):
        return client.post(f"/v1/models/{job[0]}", content=job[1]).json() | {"timing_ms": None}

    alone = [ask(job) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, jobs * 4)) == alone * 4
    assert [model["samples"] for model in client.get("/v1/stats").json()["models"]] == [40, 40]
