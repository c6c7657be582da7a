"""Valid models of one operator that scatters or selects."""

import numpy as np
from flatbuffers import flexbuffers
from numpy import bool_, float32, int32, int64

from tests.graph.tflite.harness import Case, Fed, computed, fed, floats, ints
from tests.graph.tflite.writer import options


def scatters():
    for wrap in (np.asarray, computed):
        yield Case("SCATTER_ND", [wrap(ints([2], [0], [2])), fed(3, 2), wrap(ints(4, 2))])
        yield Case(
            "SCATTER_ND", [wrap(ints([[1, 2]], [[0, 1]])), Fed(ints([5], [7])), ints(2, 3)], None, [int32]
        )
        table = options("SparseToDense", validate_indices=True)
        for indices, shape, values in [
            (ints([0, 1], [1, 2]), ints(2, 3), fed(2)),
            (ints(1, 3), ints(5), fed()),
            (np.array(2, int32), ints(3), fed()),
        ]:
            yield Case("SPARSE_TO_DENSE", [wrap(indices), wrap(shape), values, float32(-1)], table)
        for update, starts in [((2, 2, 5), (1, 1, 0)), ((1, 4, 2), (9, 1, -3)), ((3, 4, 5), (1, 0, 0))]:
            yield Case("DYNAMIC_UPDATE_SLICE", [fed(3, 4, 5), fed(*update), wrap(ints(*starts))])
        yield Case("SEGMENT_SUM", [fed(4, 2), wrap(ints(0, 0, 1, 2))])
        for kind in ("MAX", "MIN", "PROD", "SUM"):
            operands = [fed(2, 2, 3), wrap(ints([2, -1], [0, 2])), wrap(np.array(4, int32))]
            yield Case(f"UNSORTED_SEGMENT_{kind}", operands)
    yield Case("UNSORTED_SEGMENT_MAX", [Fed(ints(4, -7, 5)), Fed(ints(2, 0, 2)), ints(3)], None, [int32])
    for combiner in ("SUM", "MEAN", "SQRTN"):
        sparse = [Fed(ints(1, 3, 0)), computed(ints([0, 0], [2, 0], [2, 1])), computed(ints(3, 2))]
        table = options("EmbeddingLookupSparse", combiner=combiner)
        yield Case("EMBEDDING_LOOKUP_SPARSE", [*sparse, fed(3, low=0.5), floats(4, 3, 2)], table)


def selections():
    ties = Fed(float32([[1, 3, 3, 0, 2], [2, 2, 5, 2, -1]]))
    for k in (int32(3), computed(np.array(5, int32))):
        yield Case("TOPK_V2", [ties, k], None, [float32, int32])
    yield Case("TOPK_V2", [Fed(ints(4, 9, -1)), np.int16(2)], None, [int32, np.int16])
    for x in (bool_([[[0, 1], [1, 0]], [[0, 0], [1, 1]]]), float32([0, -2, 0, 1]), bool_([[0, 0]])):
        yield Case("WHERE", [Fed(x)], None, [int64])
    for x, dtype in [(float32([4, 1, 4, 9, 1, 1, 0]), int64), (ints(3, 3), int32)]:
        yield Case(
            "UNIQUE", [Fed(x)], options("Unique", idx_out_type=dtype.__name__.upper()), [x.dtype, dtype]
        )
    yield Case(
        "HASHTABLE_LOOKUP", [Fed(ints(7, 2, -3)), ints(-3, 0, 7), floats(3, 2)], None, [float32, np.uint8]
    )
    for lengths, axes in [(ints(3, 0), {"seq_dim": 2}), (ints(2, 1, 3, 3), {"seq_dim": 1, "batch_dim": 2})]:
        yield Case("REVERSE_SEQUENCE", [fed(2, 3, 4), Fed(lengths)], options("ReverseSequence", **axes))


def suppressions():
    boxes, scores = fed(30, 4, low=0, high=1), fed(30, low=0, high=1)
    for most, score in [(int32(5), 0.1), (computed(np.array(40, int32)), 0.5), (int32(3), 2)]:
        operands = [boxes, scores, most, float32(0.2), float32(score)]
        yield Case("NON_MAX_SUPPRESSION_V4", operands, None, [int32, int32])
        yield Case("NON_MAX_SUPPRESSION_V5", [*operands, float32(0.3)], None, [int32, float32, int32])
    # An overlap and a score that equal their thresholds.
    boxes, scores = Fed(float32([[0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6]])), Fed(float32([0.9, 0.8, 0.5]))
    yield Case(
        "NON_MAX_SUPPRESSION_V4", [boxes, scores, int32(3), float32(0.5), float32(0.5)], None, [int32] * 2
    )


def detection(*, columns=4, scores=None, **settings):
    settings = {
        "max_detections": 6,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.3,
        "y_scale": 10.0,
        "x_scale": 8.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        **settings,
    }
    anchors = np.hstack([floats(40, 2, low=0, high=1), floats(40, 2, low=0.2, high=0.5)])
    operands = [fed(1, 40, columns), scores or fed(1, 40, 4, low=0, high=1), anchors]
    table = flexbuffers.Dumps({name: value for name, value in settings.items() if value is not None})
    return Case("TFLite_Detection_PostProcess", operands, bytes(table), [float32] * 4)


def detections():
    yield detection()
    yield detection(columns=6, num_classes=4, max_classes_per_detection=2)
    yield detection(use_regular_nms=True)
    yield detection(use_regular_nms=True, detections_per_class=1)
    yield detection(use_regular_nms=True, nms_score_threshold=0.98)
    # Scores as coarse as those of a quantised model, which tie with each other and with the threshold.
    coarse = Fed(np.floor(floats(1, 40, 4, low=0, high=3)) / 4)
    for regular in (False, True):
        yield detection(scores=coarse, nms_score_threshold=0.5, use_regular_nms=regular)


FAMILIES = [scatters, selections, suppressions, detections]
