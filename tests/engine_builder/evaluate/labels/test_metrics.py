import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from engine_builder.evaluate.labels.scoring import paired_scores
from quantrt.vision.results import Detections
from quantrt.vision.tasks.average_precision import AveragePrecision, Objects
from quantrt.vision.tasks.segmentation import MeanIou, count_pixels

A, B, NOWHERE = [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]


def objects(*boxes, crowd=False):
    return Objects(
        np.array(boxes, float).reshape(-1, 4), np.zeros(len(boxes), int), np.full(len(boxes), crowd)
    )


def found(*boxes):
    scores = np.linspace(0.9, 0.5, len(boxes))
    return Detections(np.array(boxes, float).reshape(-1, 4), scores, np.zeros(len(boxes), int))


@pytest.mark.parametrize(
    ("boxes", "mean", "at_half"),
    [
        ([], 0, 0),
        ([A, B], 1, 1),
        ([A], 51 / 101, 51 / 101),
        ([A, NOWHERE, B], (51 + 50 * 2 / 3) / 101, (51 + 50 * 2 / 3) / 101),
        ([[0, 0, 10, 7.2], [20, 20, 30, 27.2]], 0.5, 1),
    ],
)
def test_known_average_precisions(boxes, mean, at_half):
    result = AveragePrecision([objects(A, B)], [found(*boxes)])(np.ones((1, 1), int))
    assert (result["mAP"][0], result["AP50"][0]) == pytest.approx((mean, at_half))


def random_case(rng):
    size = rng.integers(0, 6)
    corners = rng.uniform(0, 50, (size, 2))
    boxes, classes = np.hstack([corners, corners + rng.uniform(15, 30, (size, 2))]), rng.integers(0, 3, size)
    rows = rng.integers(0, size, 6) if size else np.zeros(0, int)
    guesses = Detections(boxes[rows] + rng.normal(0, 2, (len(rows), 4)), rng.random(len(rows)), classes[rows])
    return Objects(boxes, classes, rng.random(size) < 0.2), guesses


def map_by_pycocotools(cases):
    def record(image, box, class_id, **more):
        return {"image_id": image, "category_id": class_id, "bbox": [*box[:2], *(box[2:] - box[:2])], **more}

    wanted, guesses = [], []
    for image, (truth, result) in enumerate(cases):
        for box, class_id, crowd in zip(truth.boxes_xyxy, truth.class_ids, truth.crowd, strict=True):
            wanted.append(record(image, box, class_id, id=len(wanted) + 1, iscrowd=crowd, area=1))
        for box, class_id, score in zip(result.boxes_xyxy, result.class_ids, result.scores, strict=True):
            guesses.append(record(image, box, class_id, score=score))
    coco, images = COCO(), [{"id": image} for image in range(len(cases))]
    coco.dataset = {"info": {}, "images": images, "annotations": wanted}
    coco.dataset["categories"] = [{"id": class_id} for class_id in range(3)]
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes(guesses), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    return judge.stats[:2]


@pytest.mark.parametrize("seed", range(3))
def test_weighted_images_score_as_pycocotools_scores_their_copies(seed):
    rng = np.random.default_rng(seed)
    cases = [random_case(rng) for _ in range(12)]
    weights = np.vstack([np.ones(12, int), rng.integers(0, 3, (2, 12))])
    result = AveragePrecision(*zip(*cases, strict=True))(weights)
    for row, counts in enumerate(weights):
        copies = [case for case, times in zip(cases, counts, strict=True) for _ in range(times)]
        assert [result["mAP"][row], result["AP50"][row]] == pytest.approx(map_by_pycocotools(copies))


def test_known_mean_iou_leaves_out_ignored_pixels_and_absent_classes():
    first = count_pixels(np.array([0, 0, 1, 1, 255]), np.array([0, 1, 1, 3, 1]))
    second = count_pixels(np.array([0, 2]), np.array([0, 2]))
    result = MeanIou([first, second])(np.array([[1, 1], [2, 0]]))
    assert result["mIoU"] == pytest.approx([(2 / 3 + 1 / 3 + 1) / 3, (1 / 2 + 1 / 3) / 2])
    assert result["pixel_accuracy"] == pytest.approx([4 / 6, 2 / 4])


def mean_of(values):
    return lambda weights: {"mean": weights @ values / len(values)}


def test_intervals_have_the_width_that_theory_gives_and_are_paired():
    values = np.random.default_rng(0).uniform(0.2, 0.8, 400)
    (score,) = paired_scores(mean_of(values), mean_of(values - 0.01), 400)
    assert np.ptp(score.source.interval) == pytest.approx(100 * 2 * 1.96 * values.std() / 20, rel=0.1)
    assert score.difference.interval == (-1, -1)


def test_a_few_images_get_no_interval():
    (score,) = paired_scores(mean_of(np.ones(3)), mean_of(np.ones(3)), 3)
    assert (score.source.value, score.source.interval) == (100, None)
