from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantrt
from quantrt.runtime.model import Model
from quantrt.spec import Spec
from tests.doubles.bundles import make_bundle
from tests.service.doubles import edit_manifest

IMAGES = [np.full((8, 8, 3), 255 * np.eye(3)[index % 3], np.uint8) for index in range(5)]
ROWS = "y = ReduceMean<axes=[2,3], keepdims=0>(x)"
MIXES_ROWS = (
    "m = ReduceMean<axes=[2,3], keepdims=0>(x)  c = ReduceMean<axes=[0]>(m)  z = Sub(m, m)  y = Add(z, c)"
)


def load(folder, nodes, monkeypatch, resize="stretch"):
    monkeypatch.setattr("quantrt.runtime.model.Model.max_batch", 4)
    path = make_bundle(folder / "m", f"g (float[N,3,8,8] x) => (float[N,3] y) {{ {nodes} }}", "fp32").path
    preprocess = {"height": 8, "width": 8, "layout": "NCHW", "std": 255, "resize": resize}
    edit_manifest(path, spec=Spec(preprocess=preprocess, decoder={"type": "classify"}).model_dump())
    return quantrt.load(path, backend="onnxruntime", threads=1)


@pytest.mark.parametrize(("nodes", "batches"), [(ROWS, [4, 1]), (MIXES_ROWS, [1] * 5)])
def test_a_list_runs_in_batches_unless_that_changes_the_results(nodes, batches, tmp_path, monkeypatch):
    with load(tmp_path, nodes, monkeypatch) as model:
        model.predict(IMAGES[:2])
        run, sizes = model.backend.run, []
        model.backend.run = lambda feeds: sizes.append(len(feeds["x"])) or run(feeds)
        assert [each.result.class_ids[0] for each in model.predict(IMAGES)] == [0, 1, 2, 0, 1]
    assert sizes == batches


def test_an_empty_list_a_bad_image_and_tiles_for_a_classifier(tmp_path, monkeypatch):
    with load(tmp_path, ROWS, monkeypatch) as model:
        assert model.predict([]) == []
        assert model.predict(np.hstack(IMAGES), roi="16,0,24,8").result.class_ids[0] == 2
        with pytest.raises(quantrt.InputError, match="Image 6: This is not an image"):
            model.predict([*IMAGES, b"text"])
        with pytest.raises(quantrt.InputError, match="takes no tile"):
            model.predict(IMAGES[0], tile=64)


def test_reused_input_tensors_carry_nothing_from_one_image_to_another(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = [
        rng.integers(0, 256, (*size, 3), np.uint8) for size in rng.choice([(4, 8), (8, 4), (8, 8)], 200)
    ]
    with load(tmp_path, ROWS, monkeypatch, "letterbox") as model, ThreadPoolExecutor(4) as pool:
        plain = Model(model.bundle, model.backend)
        expected = [plain.predict(image).result.scores for image in images]
        for predictions in (list(pool.map(model.predict, images)), model.predict(images)):
            np.testing.assert_array_equal([each.result.scores for each in predictions], expected)


def test_only_tensors_that_no_caller_has_seen_are_reused(tmp_path, monkeypatch):
    with load(tmp_path, ROWS, monkeypatch, "letterbox") as model:
        run, seen = model.backend.run, []
        model.backend.run = lambda feeds: seen.append(feeds["x"]) or run(feeds)
        owned = model.prepare(IMAGES[0])[0]["x"]
        for each in (model, Model(model.bundle, model.backend)):
            each.predict(IMAGES[1])
            each.predict(IMAGES[2])
    assert [np.shares_memory(*pair) for pair in (seen[:2], seen[2:], (owned, seen[0]))] == [
        True,
        False,
        False,
    ]
