"""NMS plugins as standard operators, against a plain implementation of what the plugins document."""

import numpy as np
import onnx
import pytest

from engine_builder.ir.run import Runner
from engine_builder.normalize.passes.nms import replace_nms_plugins
from quantrt.errors import InputError
from tests.graphs import as_model, graph_of

EFFICIENT = "EfficientNMS_TRT<score_threshold=0.6, iou_threshold=0.3, max_output_boxes={slots} {more}>"
BATCHED = "{op}<scoreThreshold=0.6, iouThreshold=0.3, keepTopK=9, backgroundLabelId=1 {more}>"
OUTPUTS = "int32[B,1] count, float[B,K,4] boxes, float[B,K] scores, {}[B,K] classes"


def plugin_graph(call, feeds, outputs, opset=13):
    inputs = ", ".join(f"float{list(values.shape)} {name}" for name, values in feeds.items())
    names = ", ".join(part.split()[-1] for part in outputs.split(", "))
    return graph_of(f"g ({inputs}) => ({outputs}) {{ {names} = {call}({', '.join(feeds)}) }}", opset)


def replaced(graph, feeds):
    assert len(replace_nms_plugins(graph)) == 1 and replace_nms_plugins(graph) == []
    onnx.checker.check_model(as_model(graph), full_check=True)
    return list(Runner(graph)(feeds).values())


def iou(a, b, extra):
    inner = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra, 0, None).prod()
    return inner / ((a[2:] - a[:2] + extra).prod() + (b[2:] - b[:2] + extra).prod() - inner)


def assert_greedy_nms(found, corners, scores, *, background, agnostic=False, extra=0, no_class=0, clip=False):
    for image, (count, boxes, best, classes) in enumerate(zip(*found, strict=True)):
        table, kept = np.broadcast_to(corners[image], (*scores.shape[1:], 4)), []
        for at in sorted(np.ndindex(scores.shape[1:]), key=lambda at: -scores[image][at]):
            rivals = [other for other in kept if agnostic or other[1] == at[1]]
            free = all(iou(table[at], table[other], extra) <= 0.3 for other in rivals)
            if scores[image][at] > 0.6 and at[1] != background and free and len(kept) < len(best):
                kept.append(at)
        spare = len(best) - len(kept)
        assert count.item() == len(kept)
        assert classes.tolist() == [at[1] for at in kept] + [no_class] * spare
        np.testing.assert_allclose(best, [scores[image][at] for at in kept] + [0] * spare, atol=1e-6)
        wanted = np.array([table[at] for at in kept] + [[0] * 4] * spare)
        np.testing.assert_allclose(boxes, wanted.clip(0, 1) if clip else wanted, atol=1e-5)


@pytest.mark.parametrize("seed", range(32))
def test_efficient_nms_in_every_mode(seed):
    rng = np.random.default_rng(seed)
    per_class, agnostic, centres, anchored, sigmoid = ((seed >> bit) & 1 for bit in range(5))
    background, slots = int(rng.integers(-1, 3)), int(rng.choice([4, 50]))
    raw, anchors = np.sort(rng.random((3, 12, 3 if per_class else 1, 4))), np.sort(rng.random((1, 12, 1, 4)))
    logits = rng.normal(0, 1, (3, 12, 3)) - [[[0]], [[9]], [[0]]]  # The second image has no detections.
    scores, first, second = 1 / (1 + np.exp(-logits)), raw[..., :2], raw[..., 2:]
    if anchored and centres:
        first, second = first * anchors[..., 2:] + anchors[..., :2], np.exp(second) * anchors[..., 2:]
    corners = (
        np.concatenate([first - second / 2, first + second / 2], -1) if centres else raw + anchored * anchors
    )
    feeds = {"b": raw if per_class else raw[:, :, 0], "s": logits if sigmoid else scores}
    feeds = {
        k: v.astype(np.float32) for k, v in (feeds | ({"a": anchors[:, :, 0]} if anchored else {})).items()
    }
    more = f", class_agnostic={agnostic}, box_coding={centres}, score_activation={sigmoid}"
    call = EFFICIENT.format(slots=slots, more=f"{more}, background_class={background}")

    found = replaced(plugin_graph(call, feeds, OUTPUTS.format("int32"), [11, 13, 18][seed % 3]), feeds)

    assert found[0][0, 0] > 0 and found[1].shape == (3, slots, 4)
    assert_greedy_nms(found, corners, scores, background=background, agnostic=agnostic)


def batched_feeds(classes_with_boxes):
    rng = np.random.default_rng(0)
    return {
        "b": np.sort(3 * rng.random((2, 8, classes_with_boxes, 4), np.float32)),
        "s": rng.random((2, 8, 3), np.float32),
    }


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize("sets", [1, 3])
@pytest.mark.parametrize(
    ("more", "keys"), [("", {"clip": True}), (", isNormalized=0, clipBoxes=0", {"extra": 1})]
)
def test_the_batched_plugins(op, sets, more, keys):
    feeds = batched_feeds(sets)
    found = replaced(plugin_graph(BATCHED.format(op=op, more=more), feeds, OUTPUTS.format("float")), feeds)
    assert_greedy_nms(found, feeds["b"], feeds["s"], background=1, no_class=-1, **keys)


def test_mmdeploys_plugin_gives_dets_and_labels():
    feeds, call = (
        batched_feeds(1),
        "local.TRTBatchedNMS<score_threshold=0.6, iou_threshold=0.3, keep_topk=20>",
    )
    dets, labels = replaced(plugin_graph(call, feeds, "float[B,K,5] dets, int32[B,K] labels"), feeds)
    found = (labels >= 0).sum(axis=1), dets[..., :4], dets[..., 4], labels
    assert_greedy_nms(found, feeds["b"], feeds["s"], background=-1, no_class=-1)


@pytest.mark.parametrize("after", ["MatMul(boxes, w)", "local.Other_TRT(boxes)"])
def test_a_plugin_that_a_layer_or_another_plugin_follows_stays(after):
    body = f"n, boxes, p, c = {EFFICIENT.format(slots=5, more='')}(b, s) y = {after}"
    graph = graph_of(f"g (float[1,8,4] b, float[1,8,3] s) => (float[1,5,4] y) {{ {body} }}", w=np.eye(4))
    assert replace_nms_plugins(graph) == []


@pytest.mark.parametrize("slots", ["-1", '"many"', "[1, 2]", "2000000000"])
def test_an_unusable_attribute_is_named(slots):
    graph = plugin_graph(EFFICIENT.format(slots=slots, more=""), batched_feeds(1), OUTPUTS.format("int32"))
    with pytest.raises(InputError, match="invalid value for the attribute 'max_output_boxes'"):
        replace_nms_plugins(graph)
