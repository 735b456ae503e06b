"""Seeded random layouts, and random training loops against the reference."""

from contextlib import nullcontext

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn, optim

from shardwise._params.layout import ALIGNMENT_BYTES, TensorSpec, flat_layout, whole_layout
from tests.core.pair import Pair, clip_by_value
from tests.core.test_parameters import Branches, routed

# No shrinking: every failing attempt would restart the ranks.
SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, phases=[Phase.generate]
)
ENTRIES = st.lists(st.tuples(st.integers(0, 300), st.sampled_from([2, 4, 8])), max_size=20).map(
    lambda sizes: [
        TensorSpec(index, numel, size, size) for index, (numel, size) in enumerate(sizes)
    ]
)
RANKS, CAPS = st.integers(1, 9), st.floats(0.1, 4000)


def elements_held(layouts, entries, ranks):
    """Checks that each element has one owner, and lies in that owner's shard."""
    counts = [np.zeros(entry.numel, dtype=int) for entry in entries]
    held, owned = [0] * ranks, set()
    for layout in layouts:
        offsets = {entry.index: at for entry, at in zip(layout.specs, layout.offsets, strict=True)}
        filled = np.zeros(layout.numel, dtype=int)
        for rank in range(ranks):
            for piece in layout.pieces(rank):
                length, start = piece.stop - piece.start, layout.bounds[rank] + piece.offset
                assert start + length <= layout.bounds[rank + 1]
                assert not length or start == offsets[piece.index] + piece.start
                counts[piece.index][piece.start : piece.stop] += 1
                filled[start : start + length] += 1
                held[rank] += length
                owned.add(piece.index)
        assert (filled <= 1).all()
        assert len({entry.kind for entry in layout.specs}) == 1
    assert all((count == 1).all() for count in counts)
    assert len(owned) == len(entries)
    return held


@SEEDED
@given(ENTRIES, RANKS, CAPS)
def test_flat_shards_cover_everything_once_and_are_balanced(entries, ranks, cap):
    layouts = flat_layout(entries, ranks, cap)
    held = elements_held(layouts, entries, ranks)
    padding = ALIGNMENT_BYTES // 2 * (len(entries) / ranks + len(layouts))
    assert max(held) <= sum(held) / ranks + padding
    for layout in layouts:
        assert len(set(np.diff(layout.bounds))) == 1
        assert len(layout.specs) == 1 or sum(e.numel * e.itemsize for e in layout.specs) <= cap


@SEEDED
@given(ENTRIES, RANKS, CAPS)
def test_whole_tensors_have_one_owner_each(entries, ranks, cap):
    layouts = whole_layout(entries, [0] * ranks, cap)
    held = elements_held(layouts, entries, ranks)
    assert max(held) - min(held) <= max((entry.numel for entry in entries), default=0)
    assert sum(len(each.pieces(rank)) for each in layouts for rank in range(ranks)) == len(entries)


PATHS = st.lists(st.lists(st.integers(0, 2), max_size=3), min_size=3, max_size=3)
ACTIONS = st.one_of(
    st.tuples(st.just("backward"), st.booleans(), PATHS),
    st.tuples(st.just("backward"), st.just(False), PATHS),
    st.tuples(st.just("zero_grad"), st.booleans(), st.booleans()),
    st.tuples(st.just("clip"), st.sampled_from([1, 2, "inf", "value", "built in"])),
    st.tuples(st.just("step")),
    st.tuples(st.just("freeze"), st.integers(0, 2), st.booleans()),
)


def run_actions(actions, cap):
    pair = Pair(
        optim.SGD, model=Branches(3), momentum=0.5, weight_decay=0.1, options={"bucket_cap_mb": cap}
    )
    for action, *arguments in actions:
        if action == "backward":
            quiet, paths = arguments
            pair.loss = routed(lambda _, rank, paths=paths: paths[rank])
            with pair.optimizer.no_sync() if quiet else nullcontext():
                pair.backward()
        elif action == "zero_grad":
            for side in pair.sides:
                side[arguments[0]].zero_grad(set_to_none=arguments[1])
        elif action == "freeze":
            for model, _ in pair.sides:
                model.branches[arguments[0]].requires_grad_(arguments[1])
        elif action == "step":
            pair.step()
        elif arguments == ["value"]:
            for model, _ in pair.sides:
                clip_by_value(model, 0.02)
        elif arguments == ["built in"]:
            pair.optimizer.clip_grad_norm(0.1)
            nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        else:
            pair.clip(0.1, arguments[0])
    pair.check_gradients()
    pair.step()
    pair.check()


def test_random_loops_give_the_reference(pool):
    @SEEDED
    @given(st.lists(ACTIONS, min_size=4, max_size=14), st.sampled_from([1e-9, 3e-4, None]))
    def check(actions, cap):
        pool.run(run_actions, actions, cap)

    check()
