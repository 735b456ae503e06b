import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise._checkpoint.chunks import boxes_of_full, boxes_of_range

shapes = st.lists(st.integers(1, 5), max_size=4)


def block(tensor, box):
    return tensor[tuple(slice(o, o + n) for o, n in zip(box.offsets, box.view.shape, strict=True))]


@settings(deadline=None, max_examples=200)
@given(shapes, st.integers(1, 40), st.data())
def test_boxes_of_a_range_are_its_blocks_in_logical_coordinates(shape, limit, data):
    tensor = torch.arange(math.prod(shape)).view(shape)
    order = data.draw(st.permutations(range(len(shape))))
    start = data.draw(st.integers(0, tensor.numel() - 1))
    stop = data.draw(st.integers(start + 1, tensor.numel()))
    flat = tensor.permute(order).reshape(-1)[start:stop]
    boxes = boxes_of_range(flat, shape, order, start, limit)
    assert all(torch.equal(box.view, block(tensor, box)) for box in boxes)
    assert all(box.view.numel() <= limit for box in boxes)
    assert sorted(n for box in boxes for n in box.view.flatten().tolist()) == sorted(flat.tolist())


@settings(deadline=None, max_examples=100)
@given(shapes, st.integers(1, 40))
def test_boxes_of_a_whole_tensor_cover_each_element_once(shape, limit):
    tensor = torch.zeros(shape)
    for box in boxes_of_full(tensor, limit):
        assert box.view.numel() <= limit
        assert box.view.data_ptr() == block(tensor, box).data_ptr()
        box.view.add_(1)
    assert torch.equal(tensor, torch.ones(shape))
