"""`optimizer.state` is the plain optimizer's, on every rank."""

import copy
import io
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from shardwise._optim import state as state_module
from shardwise._optim.state_dict import FullState
from shardwise.adapters.torch_zero import ZeroRedundancyOptimizer
from tests.core.pair import Pair
from tests.core.test_random_delays import WholeAdamW
from tests.support import forks
from tests.support.graces import graces
from tests.support.pool import Pool
from tests.support.reference import assert_close, make_model, square_loss, this_rank, world_size

MODULES = {"copy": copy, "io": io, "np": np, "torch": torch}
# Each line runs for every parameter `p`, with its entry `s` and the moment `m`, and may set `seen`.
WITHOUT_GATHER = [
    "seen = [len(state), p in state, sorted(s), list(m.shape), m.numel() * m.element_size()]",
    "seen = [isinstance(s, dict), torch.is_tensor(m), str(m.device), s['exp_avg'] is m]",
    "seen = [float(s['step']), s['step'].item(), int(s.get('step')), s.get('other')]",
    "m.zero_()",
    "m.data.mul_(0.5).clamp_(-0.01, 0.01)",
    "m.add_(p.detach(), alpha=0.1)",
    "m.mul_(torch.arange(p.shape[-1]) / 3)",
    "m.masked_fill_(p > 0, 0.25)",
    "m.copy_(torch.full_like(m, 0.5))",
    "m.addcdiv_(s['exp_avg_sq'], s['exp_avg_sq'].sqrt() + 1)",
    "m.div_(s['step'])",
    "torch._foreach_mul_([m, s['exp_avg_sq']], [0.5, 2.0])",
    "torch._foreach_add_([m], [s['exp_avg_sq']])",
    "s['exp_avg'] *= 0.5",
    "s['exp_avg'] = m * 0.5 + s['exp_avg_sq']",
    "s['exp_avg'] = torch.zeros_like(p)",
    "m.data = torch.ones_like(p)",
    "s['step'] += 2",
    "s['step'].fill_(1)",
    "s['step'] = torch.tensor(7.0)",
    "s['count'] = s.get('count', 0) + 1; seen = s['count']",
    "s.update({key: value.to('cpu') for key, value in s.items()})",
    "s['exp_avg'] = m.double(); s['exp_avg'] = s['exp_avg'].float()",
    "state[p] = {key: torch.zeros_like(value) for key, value in s.items()}",
    "del m; state[p] = {}",
    "del m, s; del state[p]",
    "with torch.inference_mode(): m.to(p.device).contiguous().mul_(2)",
]
WITH_GATHER = [
    "seen = [m.norm(), m.abs().max(), m.mean(), m.flatten()[-1], (m * p).sum().detach()]",
    "seen = (m / (s['exp_avg_sq'].sqrt() + 1)).norm()",
    "seen = [m.clone(), copy.deepcopy(s), m.tolist(), np.asarray(m), m.cpu().numpy()]",
    "seen = repr(m) == repr(m.clone()), f'{m.max():.1e}' == f'{m.clone().max():.1e}'",
    "torch.save(s, file := io.BytesIO()); file.seek(0); seen = torch.load(file)",
    "seen = torch.cat([value.reshape(-1) for value in s.values()])",
    "array = (m + 1).numpy(); array += 1; seen = array",
    "m[0] = 1",
    "m[m < 0] = 0",
    "m.view(-1)[::2].zero_()",
    "for row in m: row.mul_(row.sum())",
    "m.div_(m.norm())",
    "torch.mul(m, 2, out=m)",
    "torch.manual_seed(0); m.normal_()",
    "m.copy_(m.flip(0))",
    "before = m * 2; m.zero_(); seen = before + 0",
    "seen = kept.setdefault(p, m.double()) + 0",
    "seen = kept.setdefault(p, m[0]) + 0",
    "seen = kept.setdefault(p, s)['exp_avg'] + 0",
    "old = state.pop(p); seen = [p in state, old['exp_avg'] + 0, m + 0]; state[p] = old",
    "old = s.pop('exp_avg'); seen = sorted(s); s['exp_avg'] = old.mul_(2)",
    "s['exp_avg'] = s['exp_avg_sq'].clone()",
    "state[p] = copy.deepcopy(s)",
]


@contextmanager
def no_gathers():
    with mock.patch.object(FullState, "read", side_effect=AssertionError("gathered")):
        yield


def run_line(line, model, optimizer, kept):
    seen = []
    for p in model.parameters():
        names = {**MODULES, "p": p, "state": optimizer.state, "kept": kept}
        names.update(s=optimizer.state[p], m=optimizer.state[p]["exp_avg"])
        exec(line, names)
        seen.append(names.get("seen"))
        names.clear()
    return seen


def assert_same(ours, theirs):
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, str):
        assert ours == theirs
    else:
        assert_close(ours, theirs)


def run_lines(lines, optimizer_class, in_turns):
    for line in lines:
        model = make_model()[:3]  # four parameters, which are enough for three ranks
        pair, kept = Pair(optimizer_class, model=model, eps=1e-3).train(2), ({}, {})
        for _ in range(2):
            expected = run_line(line, pair.reference, pair.plain, kept[0])
            for turn in range(world_size()) if in_turns else [this_rank()]:
                if turn == this_rank():
                    with no_gathers() if line in WITHOUT_GATHER else mock.MagicMock():
                        seen = run_line(line, pair.model, pair.optimizer, kept[1])
                dist.barrier()
            try:
                assert_same(seen, expected)
                pair.train(1).check_state()
            except Exception as error:
                raise AssertionError(line) from error


@pytest.mark.parametrize(
    ("lines", "optimizer_class", "in_turns"),
    [
        (WITHOUT_GATHER, optim.Adam, True),
        (WITHOUT_GATHER, WholeAdamW, False),
        (WITH_GATHER, optim.Adam, False),
        (WITH_GATHER, optim.Adam, True),
        (WITH_GATHER, WholeAdamW, True),
    ],
    ids=lambda value: f"{len(value)} lines" if isinstance(value, list) else None,
)
def test_a_line_does_what_it_does_to_the_plain_state(pool3, lines, optimizer_class, in_turns):
    pool3.run(with_graces, 0.005 if in_turns else 100, run_lines, lines, optimizer_class, in_turns)


def with_graces(seconds, function, *args):
    with graces(seconds):
        return function(*args)


def run_memory_format():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 4, 4)
    pair = Pair(optim.Adam, model=model, loss=lambda model, *_: model(x).square().mean()).train(1)
    for line in "m.mul_(p.detach())", "m[1:, ...][-1] = 3", "seen = [m.stride(), m + 0]":
        assert_same(*(run_line(line, *side, {}) for side in pair.sides))
    pair.train(1).check_state()


def test_state_in_another_memory_format(pool3):
    pool3.run(run_memory_format)


def run_walks():
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    pair = Pair(optim.Adam)
    assert not pair.optimizer.state and pair.optimizer.state[pair.model[0].bias] == {}
    pair.train(1)
    with no_gathers():
        _optimizer_to_device(pair.optimizer, torch.device("cpu"))
        counts = [
            sum(value.numel() for entry in each.state.values() for value in entry.values())
            for each in (pair.optimizer, pair.plain, pair.optimizer.local_optimizer)
        ]
    assert counts[0] == counts[1] > counts[2]
    assert list(pair.optimizer.state) == list(pair.model.parameters())
    pair.train(1).check_state()


@pytest.mark.parametrize("ranks", [2, 3], ids=["2ranks", "3ranks"])
def test_frameworks_move_and_count_the_state_with_no_gather(ranks):
    with Pool(ranks, server=forks.LIGHTNING) as pool:
        pool.run(run_walks)


def run_in_backward():
    pair, seen = Pair(optim.Adam).train(1), ([], [])
    for (model, optimizer), norms in zip(pair.sides, seen, strict=True):
        for param in model.parameters():
            state = optimizer.state[param]
            param.register_hook(lambda _, s=state, norms=norms: norms.append(s["exp_avg"].norm()))
    pair.train(1)
    assert_close(seen[0], seen[1][:6])


def test_hooks_may_read_the_state_during_backward(pool):
    pool.run(run_in_backward)


def run_edited_pieces():
    pair = Pair(optim.Adam).train(1)
    params = list(pair.model.parameters())
    assert [int(entry["step"]) for entry in pair.optimizer.state.values()] == [1] * 6
    pieces = list(pair.optimizer.local_optimizer.state.values())
    for entry in pieces:
        entry["step"] += 1
    moment = pair.optimizer.state[params[0]]["exp_avg"]
    for value in 1.0, 2.0:
        for entry in pieces:
            entry["exp_avg"].fill_(value)
        dist.barrier()
        assert moment.mean() == value
        assert [int(pair.optimizer.state[param]["step"]) for param in params] == [2] * 6
        dist.barrier()


def test_edits_to_the_pieces_show_in_the_state(pool3):
    pool3.run(run_edited_pieces)


def run_local_state():
    model, lacking = make_model(), 0
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, bucket_cap_mb=2e-4)
    square_loss(model, 0, 0).backward()
    optimizer.step()
    for param in (param for param in model.parameters() if param not in optimizer.state):
        lacking += 1
        with pytest.raises(KeyError, match="full_state"):
            optimizer.state[param]["exp_avg"]
    assert all(type(entry) is dict for entry in copy.deepcopy(optimizer.state).values())
    return lacking


def test_a_drop_in_keeps_each_ranks_own_state(pool3):
    assert sum(pool3.run(run_local_state))


def run_swap():
    pair = Pair(optim.Adam).train(1)
    old = [optimizer.state for _, optimizer in pair.sides]
    pair.optimizer.state, pair.plain.state = defaultdict(dict), defaultdict(dict)
    assert not pair.optimizer.state
    pair.train(1).check_state()
    pair.optimizer.state, pair.plain.state = old
    pair.train(1).check_state()


def test_the_state_can_be_put_aside_and_back(pool):
    pool.run(run_swap)


def run_masters():
    pair = Pair(optim.Adam, model=make_model().bfloat16())
    pair.backward(), pair.optimizer.step()
    entry = pair.optimizer.state[weight := pair.model[0].weight]
    assert sorted(entry) == ["exp_avg", "exp_avg_sq", "step"]
    entry["exp_avg"] = torch.ones_like(weight)
    assert entry["exp_avg"].dtype == torch.float32 and entry["exp_avg"].sum() == weight.numel()
    pair.optimizer.step()


def test_state_beside_masters_keeps_their_precision(pool2):
    pool2.run(run_masters)


def run_refusals():
    pair = Pair(optim.Adam).train(1)
    entry = pair.optimizer.state[weight := pair.model[0].weight]
    moment = entry["exp_avg"]
    for error, message, use in [
        (ValueError, "read-only", lambda: moment.numpy().fill(0)),
        (RuntimeError, "local_optimizer.state", moment.data_ptr),
        (RuntimeError, "local_optimizer.state", lambda: dist.all_reduce(moment)),
        (RuntimeError, "change the shape", moment.t_),
        (RuntimeError, "size|shape|broadcast", lambda: moment.add_(torch.ones(2))),
        (ValueError, "has shape", lambda: entry.update(exp_avg=torch.ones(2))),
        (KeyError, "no state 'm'", lambda: pair.optimizer.set_full_state(weight, "m", weight)),
    ]:
        with pytest.raises(error, match=message):
            use()
    pair.train(1).check_state()
    entry["exp_avg"] = assigned = torch.zeros_like(weight)
    with pytest.raises(RuntimeError, match=r"assigned in its place.*deepcopy"):
        moment.norm()
    assigned += 1
    with pytest.raises(RuntimeError, match="written to the tensor that it assigned"):
        pair.train(1)
    pair.optimizer.state[weight] = {}
    with pytest.raises(RuntimeError, match=r"entry was kept.*deepcopy"):
        entry["step"]


def test_what_cannot_reach_the_pieces_raises(pool):
    pool.run(run_refusals)


@graces(0.005)
def run_lone_change(how):
    pair = Pair(optim.Adam).train(1)
    saved, weight = copy.deepcopy(pair.plain.state_dict()), pair.model[0].weight
    pair.train(1)
    if how == "edit" and this_rank() == 0:
        pair.optimizer.state[weight]["exp_avg"].zero_()
    elif how == "values":
        pair.optimizer.set_full_state(weight, "exp_avg", torch.full_like(weight, this_rank()))
    elif how == "load" and this_rank() == 1:
        pair.optimizer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="parameter 0 of group 0 different optimizer state"):
        pair.train(1)
    for _, optimizer in pair.sides:
        optimizer.load_state_dict(copy.deepcopy(saved))
    pair.train(1).check_state()


@pytest.mark.parametrize("how", ["edit", "values", "load"])
def test_a_change_that_the_ranks_do_not_share_is_refused_by_the_step(pool, how):
    pool.run(run_lone_change, how)


@graces(0.005)
def run_large_loads():
    pair = Pair(optim.Adam).train(1)
    states = [copy.deepcopy(pair.train(1).plain.state_dict()) for _ in range(3)]
    with mock.patch.object(state_module, "_MOST_REPLAYED_BYTES", 0):
        if this_rank() == 0:
            pair.optimizer.load_state_dict(states[0])
            assert len(pair.optimizer.state) == 6
            with pytest.raises(RuntimeError, match=r"rank 1 has not loaded.*waits in a collective"):
                pair.optimizer.state_dict()
        dist.barrier()
        if this_rank():  # these ranks go on to the next load, and rank 0 reads the first
            for state in states[:2]:
                pair.optimizer.load_state_dict(state)
        dist.barrier()
        if this_rank() == 0:
            assert_close(pair.optimizer.state_dict()["state"], states[0]["state"])
            pair.optimizer.load_state_dict(states[1])
    pair.plain.load_state_dict(states[1])
    pair.train(1).check_state()


def test_each_reader_is_served_its_own_large_load(pool):
    pool.run(run_large_loads)


@graces(100)
def run_nothing_is_kept():
    pair = Pair(optim.Adam).train(1)
    with mock.patch("shardwise._optim.changes._on_host", side_effect=AssertionError("kept")):
        pair.optimizer.load_state_dict(saved := pair.optimizer.state_dict())
        pair.optimizer.state[pair.model[0].weight]["exp_avg"].mul_(1)
        empty = Pair(optim.Adam)
        for turn in range(world_size()):
            if turn == this_rank():
                with mock.patch("shardwise._optim.changes.SyncPoint", side_effect=AssertionError):
                    empty.optimizer.load_state_dict(saved)
            dist.barrier()
    assert_close(empty.optimizer.state_dict()["state"], saved["state"])


def test_ranks_that_come_together_or_had_no_state_keep_nothing(pool):
    pool.run(run_nothing_is_kept)
