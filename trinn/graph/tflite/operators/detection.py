"""The custom operator that ends an SSD detector: it decodes the boxes, and keeps the best."""

from __future__ import annotations

import math
import struct
from dataclasses import MISSING, dataclass, fields
from typing import Any

from flatbuffers import flexbuffers

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.composites import cut, where_less
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.tflite.operators.selection import count_kept, just_below
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import FLOAT32

_DAMAGE = (AssertionError, IndexError, OverflowError, TypeError, ValueError, struct.error)
"""How flexbuffers refuses bytes that are not a map of numbers."""


@dataclass(frozen=True)
class _Settings:
    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: int = 0

    def __post_init__(self) -> None:
        if min(self.max_detections, self.max_classes_per_detection, self.num_classes) < 1:
            raise ModelError("the numbers of detections and of classes must be positive")
        if not 0 < self.nms_iou_threshold <= 1:
            raise ModelError(f"nms_iou_threshold must be in (0, 1], got {self.nms_iou_threshold}")

    @classmethod
    def read(cls, encoded: bytes) -> _Settings:
        values: dict[str, Any] = {}
        for field in fields(cls):
            try:
                entry = flexbuffers.GetRoot(encoded).AsMap[field.name]
                values[field.name] = entry.AsInt if field.type == "int" else entry.AsFloat
            except KeyError:
                if field.default is MISSING:
                    raise ModelError(f"the option {field.name} is missing") from None
            except _DAMAGE as error:
                raise ModelError("the custom options are damaged") from error
        return cls(**values)


@lowers("TFLite_Detection_PostProcess", custom=True)
def detection_postprocess(
    encodings: Value, scores: Value, anchors: Value, *, custom_options: bytes
) -> list[Value]:
    """The boxes, classes and scores of one picture, filled up with zeros, and the number of detections."""
    settings = _Settings.read(custom_options)
    require_rank(encodings.type, 3, "the encodings")
    require_rank(scores.type, 3, "the scores")
    require_shape(anchors.type, (scores.shape[1], 4), "the anchors")
    boxes = _decode(builder.squeeze(encodings, [0]), anchors, settings)
    scores = _without_background(builder.squeeze(scores, [0]), settings.num_classes)
    choose = _best_of_each_class if settings.use_regular_nms else _best_of_all_classes
    kept, classes, scores, count = choose(boxes, scores, settings)
    kept, classes, scores = (
        _padded(column, settings.max_detections * settings.max_classes_per_detection, fill)
        for column, fill in [(kept, -1), (builder.cast(classes, FLOAT32), 0), (scores, 0)]
    )
    is_kept = elementwise("less_equal", 0, kept)
    boxes = elementwise("where", builder.unsqueeze(is_kept, [1]), builder.gather(boxes, kept), 0)
    classes, scores = (elementwise("where", is_kept, column, 0) for column in (classes, scores))
    return [builder.unsqueeze(result, [0]) for result in (boxes, classes, scores, count)]


def _decode(encodings: Value, anchors: Value, settings: _Settings) -> Value:
    """From (y, x, height, width), relative to an anchor of the same form, to two corners.

    Any further columns of the encodings are key points.
    """
    shifts, growths = cut(encodings, 1, 0, 2), cut(encodings, 1, 2, 4)
    centres, sizes = cut(anchors, 1, 0, 2), cut(anchors, 1, 2, 4)
    centres = shifts / [settings.y_scale, settings.x_scale] * sizes + centres
    halves = elementwise("exp", growths / [settings.h_scale, settings.w_scale]) * sizes * 0.5
    return builder.concat([centres - halves, centres + halves], 1)


def _without_background(scores: Value, classes: int) -> Value:
    columns = scores.shape[1]
    if isinstance(columns, int) and columns not in (classes, classes + 1):
        raise ModelError(f"{classes} classes cannot have {columns} scores")
    return cut(scores, 1, -classes, classes + 1)


def _best_of_all_classes(boxes: Value, scores: Value, settings: _Settings) -> list[Value]:
    """Boxes compete by their best score, and one that is kept is listed under each of its best classes."""
    best = builder.unsqueeze(builder.reduce(scores, "max", [1]), [0])
    kept, _ = _suppress(boxes, best, settings.max_detections, settings)
    listed = min(settings.max_classes_per_detection, settings.num_classes)
    scores, classes = builder.top_k(builder.gather(scores, kept), listed)
    repeated = builder.expand(builder.unsqueeze(kept, [1]), [1, listed])
    tables = (
        _padded(table, settings.max_classes_per_detection, fill)
        for table, fill in [(repeated, -1), (classes, 0), (scores, 0)]
    )
    return [*(builder.reshape(table, [-1]) for table in tables), count_kept(kept, FLOAT32)]


def _best_of_each_class(boxes: Value, scores: Value, settings: _Settings) -> list[Value]:
    """Boxes compete within each class, and the best of all the survivors are listed."""
    each = min(settings.detections_per_class, settings.max_detections)
    kept, scores = _suppress(boxes, builder.transpose(scores, [1, 0]), each, settings)
    ranked = where_less(kept, 0, -math.inf, scores)
    scores, places = builder.top_k(ranked, min(settings.max_detections, each * settings.num_classes))
    kept = builder.gather(kept, places)
    return [kept, places / each, scores, count_kept(kept, FLOAT32)]


def _suppress(boxes: Value, scores: Value, most: int, settings: _Settings) -> list[Value]:
    """The positions and scores of `most` boxes for one row of scores after another."""
    lowest = just_below(constant(settings.nms_score_threshold, FLOAT32))
    boxes, scores = builder.unsqueeze(boxes, [0]), builder.unsqueeze(scores, [0])
    results = builder.suppress(boxes, scores, most, overlap=settings.nms_iou_threshold, score=lowest)
    return [builder.reshape(result, [-1]) for result in results]


def _padded(x: Value, length: int, fill: int) -> Value:
    missing = length - x.type.sizes[-1]
    return builder.pad(x, [(0, 0)] * (x.rank - 1) + [(0, missing)], fill=fill) if missing else x
