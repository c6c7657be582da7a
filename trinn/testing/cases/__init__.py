"""Single-node cases, which every backend must compute as the reference does, or else refuse."""

from trinn.testing.cases.algebra import matmul_cases, reduce_cases, row_cases
from trinn.testing.cases.blocks import block_cases
from trinn.testing.cases.elementwise import map_cases
from trinn.testing.cases.epilogues import fused_cases
from trinn.testing.cases.fallbacks import fallback_cases
from trinn.testing.cases.forests import forest_cases
from trinn.testing.cases.movement import movement_cases, view_cases
from trinn.testing.cases.paged import paged_cases
from trinn.testing.cases.quantized import quantized_cases
from trinn.testing.cases.recurrent import linear_attention_cases, recurrent_cases
from trinn.testing.cases.selection import cumulative_cases, scatter_cases, suppress_cases, top_k_cases
from trinn.testing.cases.windows import filter_cases, pool_cases, resize_cases

_ANCHORS = [*row_cases(), *matmul_cases(), *filter_cases()]

CASES = [
    *map_cases(),
    *view_cases(),
    *movement_cases(),
    *reduce_cases(),
    *_ANCHORS,
    *fused_cases(_ANCHORS),
    *pool_cases(),
    *resize_cases(),
    *quantized_cases(),
    *top_k_cases(),
    *suppress_cases(),
    *scatter_cases(),
    *cumulative_cases(),
    *recurrent_cases(),
    *linear_attention_cases(),
    *fallback_cases(),
    *block_cases(),
    *forest_cases(),
    *paged_cases(),
]
