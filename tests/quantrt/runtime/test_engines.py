"""Keys, profiles and the search for a stored engine."""

import hashlib
import json

import pytest

from quantrt import InputError
from quantrt.runtime.tensorrt.engines import Builder, EngineRecord, Gpu, engine_key, find_engine, why_rebuilt
from quantrt.runtime.tensorrt.options import EngineOptions
from tests.doubles.bundles import make_bundle

ORIN = Builder(flavour="tensorrt", version="10.3.0", gpu=Gpu(name="Orin", compute_capability="8.7"))
FREE_SIZES = "g (float[N,3,H,W] x, float[2,K] t) => (float[N,3,H,W] y) { y = Relu(x) }"


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle")


def store(folder, bundle, builder):
    key = engine_key(bundle.manifest, builder)
    record = EngineRecord(
        **builder.model_dump(),
        key=key,
        model_sha256=bundle.manifest.model_sha256,
        plan_sha256=hashlib.sha256(b"plan").hexdigest(),
        options=EngineOptions.of(bundle.manifest),
        float_precision="fp16",
        kernels=2,
        int8_kernels=1,
    )
    folder.mkdir()
    (folder / f"{key}.json").write_text(record.model_dump_json())
    (folder / f"{key}.plan").write_bytes(b"plan")
    return folder / f"{key}.plan"


@pytest.mark.parametrize(
    "change",
    [
        {"flavour": "rtx"},
        {"version": "10.3.1"},
        {"gpu": Gpu(name="Xavier", compute_capability="8.7")},
        {"gpu": Gpu(name="Orin", compute_capability="7.2")},
        {"system": "another"},
    ],
)
def test_an_engine_is_found_only_by_the_builder_that_made_it(bundle, tmp_path, change):
    plan = store(bundle.path / "engines", bundle, ORIN.model_copy(update=change))

    assert find_engine(bundle, ORIN, tmp_path) is None
    reason = why_rebuilt(bundle, ORIN, tmp_path, EngineOptions.of(bundle.manifest))
    assert str(*change.values()).replace("rtx", "RTX") in reason.partition(", and this is ")[0]
    assert find_engine(bundle, ORIN.model_copy(update=change), tmp_path).plan_path == plan


@pytest.mark.parametrize(
    "change", [{"model_sha256": "0" * 64}, {"precision": "fp32"}, {"sample_shapes": {"x": (2, 16, 8, 8)}}]
)
def test_the_key_follows_the_model_and_the_options(bundle, change):
    assert engine_key(bundle.manifest.model_copy(update=change), ORIN) != engine_key(bundle.manifest, ORIN)


@pytest.mark.parametrize(("suffix", "content"), [(".plan", b"pl"), (".plan", None), (".json", b'{"key": ')])
def test_a_damaged_engine_is_named_and_passed_over(bundle, tmp_path, capsys, suffix, content):
    intact = store(bundle.path / "engines", bundle, ORIN)
    damaged = store(tmp_path / "cache", bundle, ORIN).with_suffix(suffix)
    damaged.unlink() if content is None else damaged.write_bytes(content)

    assert find_engine(bundle, ORIN, tmp_path / "cache").plan_path == intact
    assert "is damaged" in capsys.readouterr().err


def test_only_a_free_batch_gets_a_range(tmp_path):
    bundle = make_bundle(tmp_path / "b", FREE_SIZES, sample_shapes={"x": (2, 3, 64, 96), "t": (2, 7)})
    profile = EngineOptions.of(bundle.manifest).profile

    assert profile["x"].model_dump() == {"min": (1, 3, 64, 96), "opt": (2, 3, 64, 96), "max": (2, 3, 64, 96)}
    assert profile["t"].model_dump() == {"min": (2, 7), "opt": (2, 7), "max": (2, 7)}


def test_sizes_are_not_invented(tmp_path):
    with pytest.raises(InputError, match=r"'x'.*dynamic dimensions"):
        EngineOptions.of(make_bundle(tmp_path / "b", FREE_SIZES, sample_shapes={}).manifest)


def test_a_record_from_the_first_release_opens_and_gives_its_reason(bundle, tmp_path):
    options = {"recipe": 1, "precision": "int8", "profile": {}}
    old = {"key": "k", "model_sha256": bundle.manifest.model_sha256, "plan_sha256": "", "options": options}
    counts = {"float_precision": "fp16", "kernels": 2, "int8_kernels": 1}
    (tmp_path / "k.json").write_text(json.dumps(ORIN.model_dump() | old | counts))

    assert "another release" in why_rebuilt(bundle, ORIN, tmp_path, EngineOptions.of(bundle.manifest))


def test_an_engine_that_does_not_say_which_orin_it_is_for_is_rebuilt(bundle, tmp_path):
    store(bundle.path / "engines", bundle, ORIN)
    gpu = Gpu(name="Orin", compute_capability="8.7", multiprocessors=4, memory_gib=4)
    nano = ORIN.model_copy(update={"gpu": gpu})

    assert find_engine(bundle, nano, tmp_path) is None
    assert "which model of Orin" in why_rebuilt(bundle, nano, tmp_path, EngineOptions.of(bundle.manifest))
