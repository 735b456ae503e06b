"""The names that DeepSpeed-Chat, OpenRLHF and open-instruct use, beside real DeepSpeed's."""

import contextlib
import inspect
import io
import json
import logging
import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise import CheckpointError
from shardwise.adapters import deepspeed
from shardwise.adapters.deepspeed import _throughput
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import OURS, REAL, SGD, assert_same, config_of

CALLABLES = {
    "compression.helper": ["recursive_getattr", "recursive_setattr"],
    "runtime.engine": ["DeepSpeedEngine.load_module_state_dict"],
    "runtime.checkpoint_engine": [
        *("CheckpointCommitInfo", "TorchCheckpointEngine"),
        *(f"TorchCheckpointEngine.{name}" for name in ("create", "save", "load", "commit")),
    ],
    "runtime.sequence_parallel.ulysses_sp": ["UlyssesSPAttentionHF.register_with_transformers"],
    "utils.logging": [
        *(set(deepspeed.utils.logging.__all__) - {"LoggerFactory", "log_levels", "logger"}),
        "LoggerFactory.create_logger",
    ],
}


def signatures(package, callables):
    find = script.load(package, "utils").recursive_getattr
    return {
        f"{module}.{name}": [
            (each.name, repr(each.default))
            for each in inspect.signature(
                find(script.load(package, module), name)
            ).parameters.values()
        ]
        for module, names in callables.items()
        for name in names
    }


def test_signatures(compare):
    compare(signatures, CALLABLES)


def use_helpers(package):
    top, helper = script.load(package), script.load(package, "compression.helper")
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Tanh())
    helper.recursive_setattr(model, "0.0", nn.Linear(3, 4))
    helper.recursive_setattr(model, "1", nn.ReLU())
    attention = script.load(package, "runtime.sequence_parallel.ulysses_sp").UlyssesSPAttentionHF
    return [
        [repr(model), list(helper.recursive_getattr(model, "0.0.weight").shape)],
        [top.version, top.__version_major__, top.__version_minor__, top.__version_patch__],
        attention.register_with_transformers(model, "sdpa", 1, micro_batch_size=2),
    ]


def test_helpers_and_version(compare):
    compare(use_helpers)


class Mpu:
    get_data_parallel_group = staticmethod(lambda: dist.group.WORLD)
    get_data_parallel_rank = staticmethod(dist.get_rank)
    get_data_parallel_world_size = staticmethod(dist.get_world_size)


def ask_groups(package):
    engine, groups = script.start(package, config_of(1)), script.load(package, "utils.groups")
    with pytest.raises(KeyError):
        groups._get_sequence_parallel_group()
    return [
        engine.mpu,
        dist.get_process_group_ranks(groups._get_data_parallel_group()),
        [groups._get_data_parallel_rank(), groups._get_data_parallel_world_size()],
        [groups._get_sequence_parallel_rank(), groups._get_sequence_parallel_world_size()],
        groups._get_model_parallel_world_size(),
    ]


def test_groups(compare):
    compare(ask_groups)


def keeps_the_mpu():
    return script.start(OURS, config_of(1), mpu=Mpu).mpu is Mpu


def test_the_engine_keeps_its_mpu(pool2):
    assert pool2.run(keeps_the_mpu) == [True, True]


def count_epochs(package):
    engine, seen = script.start(package, config_of(2, steps=2)), []
    timer = engine.tput_timer
    for _ in range(2):
        script.loop(engine, range(5))
        seen.append([timer.epoch_count, timer.micro_step_count, timer.global_step_count])
        timer.update_epoch_count()
    return seen, timer.batch_size, timer.start_step


def test_the_timer_counts(compare):
    assert compare(count_epochs) == ([[0, 5, 2], [1, 5, 5]], 16, 2)


def test_the_timer_leaves_out_the_first_updates(monkeypatch):
    clock = iter([0, 100, 200, 203, 300, 301])
    monkeypatch.setattr(_throughput, "time", SimpleNamespace(perf_counter=clock.__next__))
    timer, speeds = _throughput.ThroughputTimer(batch_size=12), []
    for _ in range(4):
        timer.start()
        timer.stop(global_step=True)
        speeds.append(timer.avg_samples_per_sec())
    assert speeds == [-math.inf, -math.inf, 4, 6]


def check_each_backward(package, stage, steps):
    engine, seen = script.start(package, config_of(stage, SGD, steps)), []
    for step in range(3 * steps):
        is_poisoned = step == 2 * steps - 1 and dist.get_rank() == 1
        engine.backward(engine(script.own_batch(step)) * (math.inf if is_poisoned else 1))
        if package == OURS or engine.is_gradient_accumulation_boundary():
            assert engine.optimizer.check_overflow() is None
        if engine.is_gradient_accumulation_boundary():
            seen.append([engine.optimizer.overflow, engine.optimizer.has_overflow()])
        engine.step()
    return seen, engine.skipped_steps, script.weights_of(engine)


@pytest.mark.parametrize(("stage", "steps"), [(0, 2), (1, 2), (2, 1), (3, 2)])
def test_check_overflow(real, pool2, stage, steps):
    """It changes nothing, even inside an accumulation. Only DeepSpeed's ZeRO has the method."""
    ours = pool2.run(check_each_backward, OURS, stage, steps)
    assert_same(ours, real.run(check_each_backward, REAL, min(max(stage, 1), 2), steps))
    assert ours[0][:2] == ([[False, False], [True, True], [False, False]], 1)


def reduce_by_hand(package, stage, how):
    engine, seen = script.start(package, config_of(stage, SGD, steps=2)), []
    engine.enable_backward_allreduce = how != "switched off"
    read = script.load(package, "utils").safe_get_full_grad
    for step in range(4):
        with engine.no_sync() if how == "no_sync" else contextlib.nullcontext():
            engine.backward(engine(script.own_batch(step)))
        if stage == 0:
            seen.append(engine.module.first.weight.grad.clone())
        if how != "never":
            engine.allreduce_gradients()
        if stage == 0:
            seen.append(engine.module.first.weight.grad.clone())
        elif engine.is_gradient_accumulation_boundary():
            seen.append(read(engine.module.first.weight))
        engine.step()
    return seen, script.weights_of(engine)


@pytest.mark.parametrize("how", ["switched off", "no_sync", "again"])
def test_allreduce_gradients_at_stage_0(compare, how):
    compare(reduce_by_hand, 0, how)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_allreduce_gradients_gives_what_backward_would(real, pool2, stage):
    expected = real.run(reduce_by_hand, REAL, 2, "never")
    for how in ("switched off", "no_sync", "again"):
        assert_same(pool2.run(reduce_by_hand, OURS, stage, how), expected)


def load_weights(package, stage):
    engine, seen = script.start(package, config_of(stage)), []

    def load(state, **options):
        engine.load_module_state_dict({"module": state}, fetch_z3_params=True, **options)
        seen.append(script.weights_of(engine))

    def halve(src, dst):
        dst.load_state_dict({name: value / 2 for name, value in src.items()})

    state = script.Net(7 + dist.get_rank() * (stage == 3)).state_dict()  # rank 0's values win
    load(state)
    load(state, custom_load_fn=halve)
    del state["first.bias"]
    load(state, allowed_missing_keys=["first.bias"])
    load({"lm_head.bias": torch.ones(3)}, strict=False)
    for options in ({}, {"allowed_missing_keys": ["lm_head.bias"]}):
        with pytest.raises(RuntimeError, match=r"first\.bias"):
            load(state, **options)
    return seen


@pytest.mark.parametrize("stage", [2, 3])
def test_load_module_state_dict(compare, stage):
    assert_same(compare(load_weights, stage)[0], script.Net(7).state_dict())


def train_from_loaded_weights(stage, loads):
    config = config_of(stage, bf16={"enabled": True})
    engine = script.start(OURS, config, seed=0 if loads else 7)
    if loads:
        engine.load_module_state_dict({"module": script.Net(7).state_dict()})
    script.loop(engine, range(2))
    return script.masters_of(OURS, engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_loaded_weights_reach_the_masters(pool2, stage):
    loaded, built = (pool2.run(train_from_loaded_weights, stage, loads) for loads in (True, False))
    assert_same(loaded, built, tolerance=0)


def save(package, stage, folder):
    engine = script.start(package, config_of(stage), seed=3)
    engine.save_checkpoint(folder, "tag")
    return script.weights_of(engine)


def load_file(stage, file):
    engine = script.start(OURS, config_of(stage))
    try:
        engine.load_module_state_dict(torch.load(file, weights_only=False))
    except CheckpointError as error:
        return str(error)
    return script.weights_of(engine)


def test_load_module_state_dict_reads_deepspeeds_own_file(real, tmp_path):
    """On the ranks that have DeepSpeed, since the file pickles its classes."""
    saved = real.run(save, REAL, 2, str(tmp_path / "2"))
    assert_same(real.run(load_file, 3, tmp_path / "2/tag/mp_rank_00_model_states.pt"), saved)
    real.run(save, REAL, 3, str(tmp_path / "3"))
    file = tmp_path / "3/tag/zero_pp_rank_0_mp_rank_00_model_states.pt"
    assert all("pass its folder to load_checkpoint" in e for e in real.run(load_file, 3, file))


def use_logging(package, folder):
    module = script.load(package, "utils.logging")
    logger, lines, printed = module.logger, [], io.StringIO()
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((record.levelname, record.getMessage()))
    level, handlers, logger.handlers = logger.level, logger.handlers, [handler]
    try:
        module.set_log_level_from_string("INFO")
        levels = [module.get_current_level(), *map(module.should_log_le, module.log_levels)]
        for ranks in (None, [1], [-1]):
            module.log_dist("100%", ranks)
            module.log_dist_once(f"once in {folder}", ranks, logging.ERROR)
            logger.warning_once("also once in %s", folder)
            with contextlib.redirect_stdout(printed):
                module.print_dist("printed", ranks)
        module.print_configuration(SimpleNamespace(rate=0.1, batch=2), "args")
        module.print_json_dist({"a": 1}, [-1], file := folder / f"{package}{dist.get_rank()}")
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
    return levels, lines, printed.getvalue(), json.loads(file.read_text())


def test_logging(compare, tmp_path):
    assert ("INFO", "[Rank 0] 100%") in compare(use_logging, tmp_path)[1]


def test_a_lower_log_level_prints_with_no_handler_set_up(monkeypatch, capsys):
    logger, level = deepspeed.logger, deepspeed.logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    deepspeed.utils.set_log_level_from_string("info")
    logger.info("shown")
    logger.setLevel(level)
    assert capsys.readouterr().out.endswith("] shown\n")


def use_checkpoint_engine(package, folder, name):
    module = script.load(package, "runtime.checkpoint_engine")
    files = script.start(package, config_of(1)).checkpoint_engine
    assert type(files) is module.torch_checkpoint_engine.TorchCheckpointEngine
    info = module.CheckpointCommitInfo("tag", str(folder), save_latest=True)
    files.makedirs(folder / name, exist_ok=True)
    files.create(info)
    path = str(folder / name / f"{package}{dist.get_rank()}")
    module.TorchCheckpointEngine().save({"w": torch.ones(2), "any": (0, "a")}, path)
    theirs = path.replace(OURS, REAL)
    mapped = module.TorchCheckpointEngine(mmap=True)
    return files.commit(info), [each.load(f) for each in (files, mapped) for f in (path, theirs)]


def test_the_checkpoint_engine_saves_a_scripts_own_files(compare, tmp_path):
    assert compare(use_checkpoint_engine, tmp_path, "own")[1][0]["any"] == (0, "a")


def test_the_checkpoint_engine_unpickles_any_object_only_if_asked(tmp_path, monkeypatch):
    files, path = deepspeed.runtime.checkpoint_engine.TorchCheckpointEngine(), tmp_path / "own"
    files.save(SimpleNamespace(step=3), path)
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        files.load(path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        assert files.load(path).step == 3


def resume_generators(folder):
    """open-instruct's client state."""
    engine = script.start(OURS, config_of(3))
    with pytest.raises(NotImplementedError, match="pass a URL"):
        engine.checkpoint_engine = engine.checkpoint_engine
    numpy, python = np.random.RandomState(dist.get_rank()), random.Random(dist.get_rank())
    states = {"numpy": numpy.get_state(), "python": python.getstate()}
    engine.save_checkpoint(folder, client_state={"rng_states": states, "rank": dist.get_rank()})
    expected = numpy.rand(), python.random(), dist.get_rank()
    _, loaded = engine.load_checkpoint(folder)
    numpy.set_state(loaded["rng_states"]["numpy"])
    python.setstate(loaded["rng_states"]["python"])
    assert (numpy.rand(), python.random(), loaded["rank"]) == expected


def test_client_state_holds_each_ranks_generators(pool2, tmp_path):
    pool2.run(resume_generators, tmp_path)


@pytest.mark.parametrize(
    ("module", "name", "way_out"),
    [
        ("", "module_inject", "tensor_parallel"),
        ("", "profiling", "FlopCounterMode"),
        ("", "PipelineModule", "use DeepSpeed"),
        (".utils", "OnDevice", "torch.device"),
        (".checkpoint", "ds_to_universal", "any number of ranks"),
        (".compression", "compress", "use DeepSpeed"),
        (".runtime", "pipe", "use DeepSpeed for the rest"),
        (".runtime.checkpoint_engine", "FastCheckpointEngine", "TorchCheckpointEngine"),
    ],
)
def test_a_missing_name_names_the_way_out(module, name, way_out):
    message = f"has no 'deepspeed{module}.{name}'.*{way_out}"
    for statement in (f"from {OURS}{module} import {name}", f"import {OURS}{module}.{name}.inner"):
        with pytest.raises(ModuleNotFoundError, match=message):
            exec(statement, {})
    with pytest.raises(AttributeError, match=message):
        getattr(script.load(OURS, module[1:]), name)


def test_checkpointing_computes_again_and_gives_the_plain_gradients():
    layer, calls, gradients = nn.Linear(3, 3), [], []

    def block(inputs, debug):
        calls.append(debug)
        return nn.functional.dropout(layer(inputs).tanh())

    for call in (lambda f, *args, **kwargs: f(*args, **kwargs), deepspeed.checkpointing.checkpoint):
        torch.manual_seed(0)
        loss = call(block, torch.ones(4, 3), debug="own").sum()
        gradients.append(torch.autograd.grad(loss, layer.weight))
    assert calls == ["own"] * 3
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_sequence_parallelism_is_refused():
    module = deepspeed.runtime.sequence_parallel.ulysses_sp
    with pytest.raises(NotImplementedError, match="size to 1"):
        module.UlyssesSPAttentionHF.register_with_transformers("model", "sdpa", 2, 1)
    with pytest.raises(NotImplementedError, match="size to 1"):
        module.UlyssesSPDataLoaderAdapter([], sp_world_size=2)
