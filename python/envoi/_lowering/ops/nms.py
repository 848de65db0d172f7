"""torchvision's non-maximum suppression (NMS).

A box is kept unless a kept box of a higher score overlaps it. Each turn of a loop takes the next
block of boxes that are still undecided, solves that rule among them by iterating it to its fixed
point, and lets the survivors suppress the boxes that follow. The host decides a few times for
each block, and memory is linear in the number of boxes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from envoi._lowering.ops.control_flow import loop
from envoi._lowering.ops.gather import positions_of
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, ceil_divide
from envoi._lowering.value import Builder, Value

# A larger block takes fewer decisions on the host. A smaller one wastes less work on boxes that
# one of their own block suppresses.
_BLOCK = 128
# Between two tests for the fixed point. Each round settles at least one more link of a chain.
_ROUNDS = 4
# Up to this many boxes, torchvision on the CPU keeps classes apart by shifting their coordinates.
_MAX_SHIFTED_BOXES = 1000

#: Vectors of one length: x1, y1, x2, y2, the area and, in batched NMS, the class.
Boxes = Sequence[Value]


def _any(x: Value, axis: int = 0) -> Value:
    return x.reduce("maximum", [axis]).squeeze(axis)


def _rounded_down(threshold: float, dtype: torch.dtype) -> float:
    """torchvision compares a float32 overlap with a float64 threshold. This compares the same."""
    if dtype == torch.float64:
        return threshold
    nearest = np.float32(threshold)
    return float(
        np.nextafter(nearest, np.float32("-inf")) if float(nearest) > threshold else nearest
    )


def _overlaps(rows: Boxes, columns: Boxes, threshold: float) -> Value:
    """Whether the intersection over union (IoU) is too large, rounded as torchvision rounds it."""
    rows = [field.unsqueeze(1) for field in rows]
    width, height = (
        (rows[end].minimum(columns[end]) - rows[start].maximum(columns[start])).maximum(0)
        for start, end in ((0, 2), (1, 3))
    )
    shared = width * height
    is_too_large = shared / (rows[4] + columns[4] - shared) > threshold
    return is_too_large & rows[5].equal(columns[5]) if len(rows) > 5 else is_too_large


def _survivors(candidates: Value, overlaps: Value) -> Value:
    """Solves one block, whose boxes are in order."""
    builder = candidates.builder
    order = builder.iota(candidates.shape[0])
    # Row i tells which boxes would suppress box i.
    threats = overlaps & (order < order.unsqueeze(1))

    def advance(builder: Builder, operands: list[Value]) -> list[Value]:
        kept, candidates, threats = operands[1:]
        for _ in range(_ROUNDS):
            previous, kept = kept, candidates & ~_any(threats & kept, 1)
        return [_any(kept ^ previous), kept]

    first = advance(builder, [candidates, candidates, candidates, threats])
    return loop(builder, first, [candidates, threats], lambda _, state: state[:1], advance)[1]


def _decide_block(
    builder: Builder, operands: list[Any], block: int, reach: Dim | None, threshold: float
) -> list[Value]:
    """No box overlaps one that is more than `reach` places after it."""
    undecided, kept, *boxes = operands
    positions = builder.iota(undecided.shape[0])
    ranks = undecided.to(torch.int64).then("scan", kind="sum") - 1
    is_member = undecided & (ranks < block)
    # The other boxes all go to one extra slot.
    slots = is_member.select(ranks, block)
    members = builder.full([block + 1], -1, torch.int64)
    members = members.then("scatter", positions, slots, combine="replace").slice(0, 0, block)

    own = [field.take(0, members) for field in boxes]
    survives = _survivors(members >= 0, _overlaps(own, own, threshold))
    # A box whose area is NaN overlaps nothing.
    own[4] = survives.select(own[4], np.nan)
    if reach is None:
        is_hit = _any(_overlaps(own, boxes, threshold))
    else:
        start = members.reduce("maximum", [0]) + 1
        following = [field.take(0, builder.iota(reach) + start) for field in boxes]
        is_hit = _any(_overlaps(own, following, threshold)).pad([0], [1], False)
        is_hit = is_hit.take(0, positions - start)
    return [undecided & ~is_member & ~is_hit, kept | (is_member & survives.take(0, slots))]


def _in_blocks(builder: Builder, count: Value, block: int) -> Dim:
    """A size of whole blocks, so that similar counts share the loop's plans and kernels."""
    return builder.read_size((count.maximum(1) + (block - 1)) // block * block, low=block)


def _suppress(corners: Value, classes: Value | None, threshold: float) -> Value:
    """Which boxes are kept. They are in order: by class if they have one, and then by score."""
    builder, count = corners.builder, corners.shape[0]
    x1, y1, x2, y2 = (corners.pick(1, column) for column in range(4))
    boxes = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]
    if isinstance(count, int):
        block = min(max(count, 1), _BLOCK)
        padded: Dim = max(ceil_divide(count, block), 1) * block  # type: ignore[type-var]
    else:
        block, padded = _BLOCK, _in_blocks(builder, builder.lift(count, torch.int64), _BLOCK)
    reach = None
    if classes is not None:
        boxes.append(classes)
        reach = _in_blocks(builder, _longest_run(classes), block)
    boxes = [field.pad([0], [padded - count]).reshape([padded]) for field in boxes]

    threshold = _rounded_down(threshold, corners.dtype)
    decide = functools.partial(_decide_block, block=block, reach=reach, threshold=threshold)
    state = [builder.iota(padded) < count, builder.full([padded], False, torch.bool)]
    _, kept = loop(builder, state, boxes, lambda _, state: [_any(state[0])], decide)
    return kept.slice(0, 0, count)


def _longest_run(x: Value) -> Value:
    positions = x.builder.iota(x.shape[0])
    is_start = x.not_equal(x.take(0, positions - 1))
    starts = is_start.select(positions, 0).then("scan", kind="maximum")
    return (positions - starts + 1).pad([0], [1]).reduce("maximum", [0]).reshape([])


@lowers("torchvision::nms")
def nms(site: Site, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    order = scores.then("argsort", descending=True)
    kept = _suppress(boxes.widened().take(0, order), None, iou_threshold)
    return order.take(0, positions_of(kept))


@lowers("envoi::batched_nms")
def batched_nms(
    site: Site, boxes: Value, scores: Value, idxs: Value, iou_threshold: float
) -> Value:
    """The shift rounds coordinates, and lets negative ones meet another class, so it is copied."""
    is_shifted = site.builder.lift(boxes.shape[0], torch.int64) <= _MAX_SHIFTED_BOXES
    largest = boxes.flatten().pad([0], [1], -np.inf).reduce("maximum", [0])
    shifts = (idxs.to(boxes.dtype) * (largest + 1).rounded()).rounded()
    boxes = is_shifted.select((boxes + shifts.unsqueeze(1)).rounded(), boxes)
    classes = is_shifted.select(
        0, idxs.widened() if idxs.dtype.is_floating_point else idxs.to(torch.int64)
    )

    by_score = scores.then("argsort", descending=True)
    by_class = classes.take(0, by_score).then("argsort", descending=False)
    order = by_score.take(0, by_class)
    kept = _suppress(boxes.widened().take(0, order), classes.take(0, order), iou_threshold)
    kept = kept.filled(False).then("scatter", kept, by_class, combine="replace")
    return by_score.take(0, positions_of(kept))
