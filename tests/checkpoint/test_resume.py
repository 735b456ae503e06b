"""A run that is saved and loaded goes on as the unbroken one does."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.integration import open_checkpoint
from tests.checkpoint.runs import Run, assert_equal, optimizer_for
from tests.support.reference import (
    assert_close,
    assert_same_on_all_ranks,
    make_model,
    square_loss,
    this_rank,
)


@pytest.fixture
def on(request):
    """Runs a function on that many ranks, and gives rank 0's result."""

    def run(ranks, function, *args, **kwargs):
        if ranks == 1:
            return function(*args, **kwargs)
        return request.getfixturevalue(f"pool{ranks}").run(function, *args, **kwargs)[0]

    return run


def first_half(path, build, stage, **options):
    build(stage, **options).train(range(3)).save(path)


def second_half(path, build, stage, **options):
    run = build(stage, seed=1, lr=0.5, **options)
    run.load(path)
    run.train(range(3, 6))
    assert_same_on_all_ranks(run.weights())
    return run.weights()


def check_resume(on, path, before, after, build=Run.build, **options):
    on(before[0], first_half, path, build, before[1], **options)
    weights = on(after[0], second_half, path, build, after[1], **options)
    unbroken = build(None, **options).follow(range(3), before[0]).follow(range(3, 6), after[0])
    assert_close(weights, unbroken.weights())


@pytest.mark.parametrize("other", [(3, 2), (3, 1), (2, 2), (2, None), (1, 2), (1, None)], ids=str)
def test_from_four_ranks_to_fewer_and_back(on, tmp_path, other):
    check_resume(on, tmp_path / "down", (4, 2), other)
    check_resume(on, tmp_path / "up", other, (4, 2))


OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "NAdam": {},
    "ASGD": {},
    "Adagrad": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adafactor": {},
}


class Odd(nn.Module):
    """Parameters that are scalar, empty, transposed, channels-last, unused and tiny."""

    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.transposed = nn.Parameter(torch.randn(27, 7).t() / 3)
        self.unused = nn.Parameter(torch.randn(3))
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.single = nn.Parameter(torch.randn(1))

    def forward(self, inputs):
        images = (inputs @ self.transposed).view(-1, 3, 3, 3)
        return self.conv(images) * self.scalar + self.single + self.empty.sum()


def build_odd(stage, seed=0, kind=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = Odd()
    if kind is torch.optim.Adafactor:
        model.empty.requires_grad_(False)  # torch's own step divides by its size
    return Run(model, optimizer_for(model.parameters(), stage, kind, **options))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("before", "after"), [((3, 2), (2, 2)), ((1, None), (3, 2)), ((2, 2), (1, None))], ids=str
)
def test_each_kind_of_state_on_each_kind_of_parameter(on, tmp_path, name, before, after):
    kind = getattr(torch.optim, name)
    check_resume(on, tmp_path, before, after, build_odd, kind=kind, **OPTIMIZERS[name])


def build_in_other_memory_format(stage, seed=0, **options):
    run = build_odd(None, seed)
    if seed:
        run.model.conv.to(memory_format=torch.contiguous_format)
        run.model.transposed.data = run.model.transposed.data.contiguous()
    return Run(run.model, optimizer_for(run.model.parameters(), stage, **options))


def test_into_another_memory_format(on, tmp_path):
    check_resume(on, tmp_path, (3, 2), (2, 2), build_in_other_memory_format)


def build_interleaved(stage, seed=0, lr=0.01):
    """Equal shapes in interleaved groups. The run that loads lists each group backwards."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(5)))
    model[2].requires_grad_(False)
    params = list(model.parameters())[:: -1 if seed else 1]
    groups = [{"params": params[::2]}, {"params": []}, {"params": params[1::2], "lr": 3 * lr}]
    return Run(model, optimizer_for(groups, stage, lr=lr))


@pytest.mark.parametrize("after", [(2, 2), (1, None)], ids=str)
def test_each_moment_lands_on_its_own_tensor(on, tmp_path, after):
    check_resume(on, tmp_path, (3, 2), after, build_interleaved)


def noisy_loss(model, step, rank):
    noise = torch.rand(()).item() + random.random() + np.random.rand()
    return square_loss(model, step, rank) * noise


def bit_for_bit(path, stage, dtype, steps, **options):
    def start(seed):
        run = Run.build(stage, seed, dtype, **options)
        run.loss = noisy_loss
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(10 * seed + this_rank())
        return run

    unbroken = start(0).train(range(2 * steps))
    start(0).train(range(steps)).save(path)
    fresh, used = start(1), start(2).train(range(2))
    for run in (fresh, used):
        run.load(path)
        run.train(range(steps, 2 * steps))
        assert_equal(run.snapshot(), unbroken.snapshot())


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(("dtype", "steps"), [(torch.float32, 3), (torch.bfloat16, 15)], ids=str)
def test_on_the_same_ranks_the_run_goes_on_bit_for_bit(pool2, tmp_path, stage, dtype, steps):
    pool2.run(bit_for_bit, tmp_path, stage, dtype, steps)


def test_bit_for_bit_on_three_ranks_on_one_and_without_masters(pool3, tmp_path):
    pool3.run(bit_for_bit, tmp_path, 2, torch.bfloat16, 3)
    pool3.run(bit_for_bit, tmp_path, 2, torch.bfloat16, 3, master_weights=False)
    bit_for_bit(tmp_path, 2, torch.bfloat16, 3)
    bit_for_bit(tmp_path, None, torch.bfloat16, 3)


def masters_after_load(path, dtype, save_to=None):
    run = Run.build(2, seed=1, dtype=dtype)
    run.load(path)
    if save_to:
        run.save(save_to)
    return [run.optimizer.full_weight(param) for param in run.model.parameters()]


def save_with_masters(path, dtype):
    run = Run.build(2, dtype=dtype).train(range(3))
    run.save(path)
    return [run.optimizer.full_weight(param) for param in run.model.parameters()]


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("loaded", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_no_precision_is_lost_across_ranks_and_dtypes(on, tmp_path, saved, loaded):
    exact = on(3, save_with_masters, tmp_path / "a", saved)
    assert not torch.equal(exact[0], exact[0].bfloat16().float())
    assert_equal(on(2, masters_after_load, tmp_path / "a", loaded, tmp_path / "b"), exact)
    plain = Run.build(None, seed=2)
    plain.load(tmp_path / "b")
    assert_equal(plain.weights(), exact)
    assert set(plain.optimizer.state[plain.model[0].bias]) == {"step", "exp_avg", "exp_avg_sq"}


def load_weights_only(path):
    run = Run.build(2, seed=1, dtype=torch.bfloat16, lr=0.0).train(range(1))
    shardwise.load_checkpoint(path, model=run.model)
    run.save(path.with_name("again"))
    return run.train(range(1)).weights()


def test_weights_loaded_alone_win_over_the_live_masters(on, tmp_path):
    saved = Run.build(None, dtype=torch.bfloat16)
    saved.save(tmp_path / "weights")
    assert_equal(on(2, load_weights_only, tmp_path / "weights"), saved.weights())
    again = open_checkpoint(tmp_path / "again").weights()
    assert_equal(list(again.values()), [weight.float() for weight in saved.weights()])


def changing_run(path, stage, steps, ranks=None):
    """Unfreeze at step 3, add a group at 5, freeze at 7, and unfreeze that at 9."""
    model = make_model(steps[0])
    model[0].requires_grad_(False)
    run = Run(model, optimizer_for([*model[0].parameters(), *model[2].parameters()], stage))
    model[4].requires_grad_(False)
    for step in range(steps[-1] + 1):
        if step == 3:
            model[0].requires_grad_(True)
        if step == 5:
            last = model[4].requires_grad_(True)
            run.optimizer.add_param_group({"params": list(last.parameters()), "lr": 0.03})
        if step in (7, 9):
            model[2].requires_grad_(step == 9)
        if step == steps[0] > 0:
            run.load(path)
        if step in steps:
            run.follow([step], ranks(step)) if ranks else run.train([step])
    run.save(path)
    return run.weights()


def test_a_frozen_parameter_keeps_its_state_through_a_resume(on, tmp_path):
    on(3, changing_run, tmp_path / "a", 2, range(8))
    weights = on(2, changing_run, tmp_path / "a", 2, range(8, 11))
    unbroken = changing_run(tmp_path / "b", None, range(11), lambda step: 3 if step < 8 else 2)
    assert_close(weights, unbroken)


def scheduled_run(path, stage, steps, ranks=None):
    run = Run.build(stage, seed=steps[0])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 10)
    if steps[0]:
        assert run.load(path, extra={"scheduler": scheduler})["step"] == steps[0]
    rates = []
    for step in steps:
        if step in (2, 6):
            run.optimizer.param_groups[0].update(betas=(step / 10, 0.9), weight_decay=step / 5)
        rates.append(run.optimizer.param_groups[0]["lr"])
        run.follow([step], ranks(step)) if ranks else run.train([step])
        scheduler.step()
    run.save(path, extra={"scheduler": scheduler, "step": steps[-1] + 1})
    return rates, run.weights()


def test_a_schedule_and_edited_hyperparameters_go_on(on, tmp_path):
    early, _ = on(2, scheduled_run, tmp_path / "a", 2, range(4))
    late, weights = on(3, scheduled_run, tmp_path / "a", 1, range(4, 10))
    rates, unbroken = scheduled_run(tmp_path / "b", None, range(10), lambda step: 2 + (step >= 4))
    assert early + late == rates
    assert_close(weights, unbroken)


def untrained(path):
    Run.build(2, dtype=torch.bfloat16).save(path)
    run = Run.build(2, seed=1, dtype=torch.bfloat16).train(range(2))
    run.load(path)
    expected = Run.build(2, dtype=torch.bfloat16).train(range(2))
    assert_equal(run.train(range(2)).snapshot(), expected.snapshot())


def test_a_checkpoint_from_before_the_first_step_clears_later_state(pool2, tmp_path):
    pool2.run(untrained, tmp_path)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_plain_torch_starts_from_a_checkpoint_with_no_state_yet(on, tmp_path, name):
    options = {"kind": getattr(torch.optim, name), **OPTIMIZERS[name]}
    on(2, save_untrained, tmp_path, **options)
    run = Run.build(None, seed=1, **options).train(range(1))
    run.load(tmp_path)
    assert_equal(
        run.train(range(2)).weights(), Run.build(None, **options).train(range(2)).weights()
    )


def save_untrained(path, **options):
    Run.build(2, **options).save(path)


@pytest.mark.parametrize("stage", [2, None])
def test_saving_and_loading_in_inference_mode(tmp_path, stage):
    saved, run = Run.build(stage).train(range(2)), Run.build(stage, seed=1)
    with torch.inference_mode():
        saved.save(tmp_path)
        run.load(tmp_path)
    assert_equal(run.train(range(2)).snapshot(), saved.train(range(2)).snapshot())


def test_bit_for_bit_with_masters_as_the_only_state_and_with_a_narrow_gather(pool2, tmp_path):
    pool2.run(bit_for_bit, tmp_path, 2, torch.bfloat16, 3, kind=torch.optim.SGD)
    pool2.run(bit_for_bit, tmp_path, 2, torch.float32, 3, gather_dtype=torch.bfloat16)


class Counting(torch.optim.SGD):
    """Keeps a count outside its parameters' state, as some third-party optimizers do."""

    count = 0

    def step(self):
        self.count += 1
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]
        super().load_state_dict(state_dict)


def count_after_load(path, stage):
    run = Run.build(stage, kind=Counting)
    run.load(path)
    return getattr(run.optimizer, "local_optimizer", run.optimizer).count


def save_counting(path):
    Run.build(2, kind=Counting).train(range(3)).save(path)


def test_what_a_class_adds_to_its_state_dict(on, tmp_path):
    on(2, save_counting, tmp_path)
    assert on(3, count_after_load, tmp_path, 2) == count_after_load(tmp_path, None) == 3


def replicated_shards(path):
    """Each pair shards the state, and both pairs hold the same."""
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    runs = [Run.build(2, seed, process_group=pairs[this_rank() // 2]) for seed in (0, 1)]
    runs[0].loss = lambda model, step, rank: square_loss(model, step, rank % 2)
    runs[0].train(range(2)).save(path, process_group=dist.group.WORLD)
    runs[1].load(path, process_group=dist.group.WORLD)
    assert_equal(runs[1].snapshot(), runs[0].snapshot())


def test_shards_that_are_replicated_across_groups(pool4, tmp_path):
    pool4.run(replicated_shards, tmp_path)


def two_optimizers(path, steps, stage, ranks=None):
    model = make_model(steps[0])
    matrices, others = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizers = [
        optimizer_for(matrices, stage, torch.optim.Adafactor),
        optimizer_for(others, stage),
    ]
    if steps[0]:
        shardwise.load_checkpoint(path, model=model, optimizer=optimizers)
    for step in steps:
        for rank in range(ranks(step)) if ranks else [this_rank()]:
            (square_loss(model, step, rank) / (ranks(step) if ranks else 1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    shardwise.save_checkpoint(path, model=model, optimizer=optimizers)
    return list(model.parameters())


def test_two_optimizers_on_one_model(on, tmp_path):
    on(2, two_optimizers, tmp_path / "a", range(3), 2)
    weights = on(3, two_optimizers, tmp_path / "a", range(3, 6), 2)
    assert_close(weights, two_optimizers(tmp_path / "b", range(6), None, lambda s: 2 + (s >= 3)))


def in_pairs(path):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    pair = this_rank() // 2
    run = Run.build(2, seed=pair, process_group=pairs[pair]).train(range(2))
    run.save(path / str(pair))
    other = Run.build(2, seed=5, process_group=pairs[pair])
    other.load(path / str(pair))
    assert_equal(other.snapshot(), run.snapshot())


def test_the_optimizers_process_group_is_the_default(pool4, tmp_path):
    pool4.run(in_pairs, tmp_path)
    assert [open_checkpoint(tmp_path / name).ranks for name in "01"] == [2, 2]


def on_gpu(path, async_save):
    def start(seed):
        model = make_model(seed).cuda().bfloat16()
        return Run(model, optimizer_for(model.parameters(), 2))

    run = start(0).train(range(2))
    saving = run.save(path, async_save=async_save)
    expected = torch.rand(3, device="cuda"), run.train(range(2, 4)).snapshot()
    if async_save:
        saving.result()
    resumed = start(1)
    resumed.load(path)
    assert_equal((torch.rand(3, device="cuda"), resumed.train(range(2, 4)).snapshot()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("async_save", [False, True])
def test_on_a_gpu(pool2, tmp_path, async_save):
    pool2.run(on_gpu, tmp_path, async_save)
