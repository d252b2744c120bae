"""Outputs that a model sorts are compared without regard to the order of their rows."""

import numpy as np
import pytest

from engine_builder.ir.changes import ChangeLog, outputs_with_ranked_rows
from engine_builder.ir.sqnr import IDENTICAL_DB, sqnr_db
from tests.graphs import graph_of


def ranking(noise):
    text = """g (float[1,40] scores, float[40,6] table) => (float[1,30,6] rows, float[40,6] plain)
        <int64[1] k = {30}>
        { noisy = Add(scores, noise)  top, at = TopK(noisy, k)
          rows = Gather(table, at)  plain = Relu(table) }"""
    return graph_of(text, noise=np.asarray(noise, np.float32))


def test_an_exact_step_that_reorders_ties_is_identical():
    rng = np.random.default_rng(0)
    scores = np.repeat([0.9, 0.5, 0.1, 0], 10)[None].astype(np.float32)
    log = ChangeLog([{"scores": scores, "table": rng.random((40, 6), np.float32)}])
    before, after = ranking(np.zeros(40)), ranking(1e-6 * rng.random(40))
    log.latest = log.run(before)
    assert outputs_with_ranked_rows(after) == ["rows"]
    assert sqnr_db(log.latest, log.run(after)) < 3
    log.step("fold", "Folded", "exact", ["node"], after)
    assert log.changes[0].output_sqnr_db == IDENTICAL_DB


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_matched_across_outputs_and_faults_still_show(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(10, 200))
    wanted = {
        "labels": rng.integers(0, 80, (1, rows)),
        "boxes": 300 * rng.random((1, rows, 4)),
        "scores": rng.random((1, rows)),
    }
    order = rng.permutation(rows)
    found = {name: values[:, order] for name, values in wanted.items()}
    assert sqnr_db([wanted], [found], wanted) == IDENTICAL_DB
    for fault in (
        {"labels": wanted["labels"]},
        {"boxes": found["boxes"][..., ::-1]},
        {"scores": found["scores"] / 2},
    ):
        assert sqnr_db([wanted], [found | fault], wanted) < 10
