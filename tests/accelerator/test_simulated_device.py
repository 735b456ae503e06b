"""The simulator's own behaviour. Every check runs in a rank, since install() is permanent."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.support import simulated_device as sim
from tests.support.pool import Pool


@pytest.fixture(scope="module")
def ranks():
    sim.build()
    with Pool(2) as pool:
        yield pool


def _counted(counter, action):
    before = counter()
    action()
    return counter() - before


def _model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.LayerNorm(6)
    )


def _train(device, kind, options):
    model = copy.deepcopy(_model().double().to(device))
    optimizer = kind(model.parameters(), lr=0.01, **options)
    scaler = torch.amp.GradScaler(device)
    for _ in range(3):
        scaler.scale(model(torch.arange(8, device=device))[:, 0].square().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.cpu().state_dict()


def _training_matches_the_cpu():
    for kind in (torch.optim.SGD, torch.optim.AdamW):
        for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            assert_close(_train("sim", kind, options), _train("cpu", kind, options))
    captured = _train("sim", torch.optim.Adam, {"capturable": True})
    assert_close(captured, _train("cpu", torch.optim.Adam, {}), rtol=1e-4, atol=1e-5)


def _memory_is_shared_resized_and_saved():
    flat = torch.empty(0, device="sim:1")
    torch.cat([torch.ones(2, device="sim:1"), torch.zeros(2, device="sim:1")], out=flat)
    tail = flat.new_empty(0).set_(flat.untyped_storage()[8:16])
    tail.view(torch.int32).view(torch.float32).add_(3)
    file = io.BytesIO()
    torch.save(flat, file)
    file.seek(0)
    for same in (flat, torch.load(file), pickle.loads(pickle.dumps(flat))):
        assert (str(same.device), same.tolist()) == ("sim:1", [1, 1, 3, 3])
    param = nn.Parameter(torch.zeros(4))
    param.data = flat
    assert param.data_ptr() == flat.data_ptr()


def _host_waits_are_counted():
    x, host, pinned = torch.ones(3, device="sim"), torch.ones(3), torch.ones(3).pin_memory()
    waiting = [
        x.cpu,
        x.tolist,
        x.nonzero,
        torch.sim.synchronize,
        torch.sim.current_stream().synchronize,
        lambda: x[0].item(),
        lambda: bool(x[0]),
        lambda: x[[0, 1]],
        lambda: x[torch.tensor([0, 1])],
        lambda: x[x > 0],
        lambda: x.equal(x),
        lambda: x.__setitem__(0, 1),
        lambda: torch.tensor(1.0, device="sim"),
        lambda: host.copy_(x, non_blocking=True),
        lambda: pinned.copy_(x),
    ]
    assert [_counted(sim.host_waits, action) for action in waiting] == [1] * len(waiting)
    free = [
        lambda: x.copy_(host, non_blocking=True),
        lambda: pinned[1:].copy_(x[1:], non_blocking=True),
        lambda: torch.empty(3, pin_memory=True).copy_(x, non_blocking=True),
        lambda: x[x.long()] * torch.tensor(2.0),
        lambda: x.to("sim:1"),
        lambda: x.__setitem__(x > 0, 1),
        lambda: x.__setitem__(slice(2), 1),
    ]
    assert [_counted(sim.host_waits, action) for action in free] == [0] * len(free)
    event = torch.sim.current_stream().record_event()
    assert (event.query(), _counted(sim.host_waits, event.synchronize)) == (False, 1)
    sim.begin_step()
    assert (event.query(), _counted(sim.host_waits, event.synchronize)) == (True, 0)


def _random_state_is_the_devices_own():
    x, host, state = torch.ones(64, device="sim"), torch.get_rng_state(), torch.sim.get_rng_state()
    first = nn.functional.dropout(x) + torch.rand_like(x)
    torch.sim.set_rng_state(state, device="sim:0")
    assert first.equal(nn.functional.dropout(x) + torch.rand_like(x))
    assert host.equal(torch.get_rng_state())


def _misuse_raises():
    x = torch.ones(3, device="sim")
    for action in (
        lambda: x + torch.ones(3),
        lambda: x + x.to("sim:1"),
        lambda: torch.zeros(()).add_(x[0]),
        lambda: torch.sum(x, 0, out=torch.zeros(())),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            action()
    with sim.without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().dtype == torch.float64


def _streams_reach_hooks_and_races_are_counted():
    side, main, seen = torch.sim.Stream(), torch.sim.current_stream(), []
    x = torch.ones(4, device="sim", requires_grad=True)
    side.wait_stream(main)
    with torch.sim.stream(side):
        y = x * 2
        y.register_hook(lambda _: seen.append(torch.sim.current_stream()))
    y.record_stream(main)
    assert _counted(sim.races, y.sum) == 1
    main.wait_stream(side)
    assert _counted(sim.races, lambda: y.sum().backward()) == 0
    assert _counted(sim.races, x.grad.sum) == 0
    assert seen == [side] != [main]


def _collectives_move_data():
    rank = dist.get_rank()
    for backend in ("cpu:gloo,sim:simccl", "simccl"):
        group = dist.new_group(backend=backend)
        x = torch.arange(2.0, device="sim") + rank
        swapped, gathered, part, received = (x.new_empty(size) for size in (2, 4, 1, 2))
        before = sim.host_waits(), sim.races()
        dist.all_to_all_single(swapped, x, group=group)
        group._allgather_base(gathered, x).wait()
        group._reduce_scatter_base(part, x).wait()
        for work in (dist.isend(x, 1 - rank, group), dist.irecv(received, 1 - rank, group)):
            work.wait()
        dist.barrier(group)
        assert (sim.host_waits(), sim.races()) == before
        expected = [rank, rank + 1, 0, 1, 1, 2, 1 + 2 * rank, 1 - rank, 2 - rank]
        assert torch.cat([swapped, gathered, part, received]).tolist() == expected
    work = dist.all_reduce(x, group=group, async_op=True)
    assert _counted(sim.races, x.sum) == 1
    work.wait()
    assert _counted(sim.races, x.sum) == 0
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)


def _ddp_never_waits():
    group = dist.new_group(backend="simccl")
    model = nn.parallel.DistributedDataParallel(_model().to("sim"), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.arange(8, device="sim") + dist.get_rank())[:, 0].square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(), step()  # the second rebuilds the buckets
    assert (_counted(sim.host_waits, step), _counted(sim.races, step)) == (0, 0)


@pytest.mark.parametrize(
    "check",
    [
        _training_matches_the_cpu,
        _memory_is_shared_resized_and_saved,
        _host_waits_are_counted,
        _random_state_is_the_devices_own,
        _misuse_raises,
        _streams_reach_hooks_and_races_are_counted,
        _collectives_move_data,
        _ddp_never_waits,
    ],
    ids=lambda check: check.__name__.lstrip("_"),
)
def test_simulator(ranks, check):
    ranks.run(sim.install)  # a failure restarts the ranks
    ranks.run(check, timeout=60)
