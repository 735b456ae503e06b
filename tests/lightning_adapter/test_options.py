"""The names, the two distributions, and what the strategies refuse."""

import sys

import jsonargparse
import lightning
import pytest
import pytorch_lightning
import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning_fabric.strategies import STRATEGY_REGISTRY as STANDALONE_FABRIC_REGISTRY
from pytorch_lightning.strategies import StrategyRegistry as StandaloneRegistry
from torch import nn

from shardwise.adapters import lightning as adapter
from shardwise.adapters._lightning._strategy import register_names
from shardwise.adapters.lightning import standalone, unified
from shardwise.integration import OPTION_NAMES
from tests.lightning_adapter.support import (
    NAMES,
    Net,
    both_stages,
    fit,
    loader,
    make_fabric,
    make_trainer,
    sgd,
)
from tests.support.launch import run
from tests.support.reference import assert_close, square_loss, this_rank

both_classes = pytest.mark.parametrize(
    "strategy_class", [unified.ShardedStrategy, unified.FabricShardedStrategy]
)


@pytest.mark.parametrize(
    ("registry", "strategy_class"),
    [
        (StrategyRegistry, unified.ShardedStrategy),
        (STRATEGY_REGISTRY, unified.FabricShardedStrategy),
        (StandaloneRegistry, standalone.ShardedStrategy),
        (STANDALONE_FABRIC_REGISTRY, standalone.FabricShardedStrategy),
    ],
)
def test_the_names(registry, strategy_class):
    ours = {
        name: registry.get(name)
        for name in registry
        if registry[name]["strategy"] is strategy_class
    }
    for name in [name for name in ours if "_find_unused_parameters_" not in name]:
        for word in ("true", "false"):
            twin = ours.pop(f"{name}_find_unused_parameters_{word}")
            assert (twin._options, twin._start_method) == (
                ours[name]._options,
                ours[name]._start_method,
            )
            asked = word == "true" if twin.stage == 1 else None
            assert twin._ddp_kwargs.get("find_unused_parameters") is asked
    assert {name: (each.stage, each._start_method) for name, each in ours.items()} == {
        "shardwise": (2, "popen"),
        "shardwise_stage_1": (1, "popen"),
        "shardwise_stage_1_offload": (1, "popen"),
        "shardwise_stage_2": (2, "popen"),
        "shardwise_stage_2_offload": (2, "popen"),
        "shardwise_stage_3": (3, "popen"),
        "shardwise_stage_3_offload": (3, "popen"),
        "shardwise_spawn": (2, "spawn"),
        "shardwise_notebook": (2, "fork"),
        "ddp_sharded": (2, "popen"),
        "ddp_sharded_spawn": (2, "spawn"),
    }
    offloads = {
        name: (each._options.offload_optimizer, each._options.offload_parameters)
        for name, each in ours.items()
    }
    assert {name: pair for name, pair in offloads.items() if any(pair)} == {
        "shardwise_stage_1_offload": (True, False),
        "shardwise_stage_2_offload": (True, False),
        "shardwise_stage_3_offload": (True, True),
    }
    for name, each in ours.items():
        assert each._options.offload_gradients == (name.endswith("_offload") and each.stage > 1)


def test_a_name_that_is_taken_is_left_alone():
    registry = type(StrategyRegistry)()
    registry.register("ddp_sharded", DDPStrategy)
    register_names(registry, unified.ShardedStrategy)
    assert type(registry.get("ddp_sharded")) is DDPStrategy


@pytest.mark.parametrize(
    ("imported", "expected"),
    [
        ([lightning, pytorch_lightning], "unified"),
        ([lightning], "unified"),
        ([pytorch_lightning], "standalone"),
    ],
)
def test_the_classes_follow_the_imported_distribution(monkeypatch, imported, expected):
    for module in {lightning, pytorch_lightning} - set(imported):
        monkeypatch.delitem(sys.modules, module.__name__)
    assert adapter._register_everywhere() == expected


def test_without_lightning_the_error_names_the_extra():
    code = (
        "import sys; sys.modules.update(lightning=None, pytorch_lightning=None); "
        "import shardwise.adapters.lightning"
    )
    last_line = run([sys.executable, "-c", code], check=False).stdout.splitlines()[-1]
    assert last_line.startswith("ImportError") and "pip install lightning" in last_line


@both_classes
def test_every_option_of_the_core_is_taken(strategy_class):
    assert strategy_class()._sharded._options.keys() == set(OPTION_NAMES) - {"module"}
    assert strategy_class(stage="auto").stage == 2


@both_classes
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stage": 4}, ValueError, "not 4"),
        ({"stage": 3, "static_graph": True}, ValueError, "stage 3 does not use"),
        ({"stage": 3, "module": nn.Identity()}, TypeError, "no option 'module'"),
        ({"master_weight": True}, TypeError, "Did you mean 'master_weights'"),
        ({"offload_optimizer": "nvme"}, (TypeError, ValueError), "(?i)nvme"),
        ({"offload_parameters": True}, ValueError, "stage=3"),
        ({"stage": 1, "offload_gradients": True}, ValueError, "needs stage 2 or 3"),
        ({"offload_params": True}, TypeError, "Did you mean 'offload_parameters'"),
        ({"sharded_checkpoint": "no"}, TypeError, "True or False"),
        ({"reduce_in_step": True}, ValueError, "still be local"),
        ({"static_graph": True}, ValueError, "stage=1"),
        ({"stage": 1, "reduce_dtype": torch.bfloat16}, ValueError, "stage=2"),
    ],
)
def test_bad_options_raise_before_any_launch(strategy_class, options, error, message):
    with pytest.raises(error, match=message):
        strategy_class(**options)


@both_stages
def test_a_parser_that_passes_every_default_changes_none(stage):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=DDPStrategy)
    arguments = {"stage": stage, "gather_dtype": "torch.bfloat16", "timeout": "0:05:00"}
    path = "shardwise.adapters.lightning.ShardedStrategy"
    parsed = parser.parse_object({"strategy": {"class_path": path, "init_args": arguments}})
    strategy = parser.instantiate(parser.parse_string(parser.dump(parsed))).strategy
    assert strategy._sharded._options["gather_dtype"] is torch.bfloat16
    assert strategy._ddp_kwargs.get("find_unused_parameters") is (True if stage == 1 else None)


def test_hooks_of_ddp_that_cannot_be_honoured():
    with pytest.raises(ValueError, match="reduce_dtype"):
        unified.ShardedStrategy(ddp_comm_hook=print)
    with pytest.raises(ValueError, match="Post-local SGD"):
        unified.ShardedStrategy(stage=1, model_averaging_period=4)


def ignoring():
    module = Net()
    module._ddp_params_and_buffers_to_ignore = ["net.0.bias"]
    module.net[0].bias.data += this_rank()
    return module


def _refusals(stage):
    def manual(configure):
        module = Net(configure)
        module.automatic_optimization = False
        return module

    with pytest.raises(ValueError, match="share a parameter"):
        fit(NAMES[stage], lambda: manual(lambda module: [sgd(module), sgd(module.net[0])]))
    with pytest.raises(ValueError, match="LBFGS cannot be sharded"):
        fit(NAMES[stage], lambda: Net(lambda module: torch.optim.LBFGS(module.parameters())))
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="share a parameter"):
        make_fabric(NAMES[stage]).setup(model, sgd(model), sgd(model))


@both_stages
def test_optimizers_that_cannot_be_sharded(pool2, stage):
    pool2.run(_refusals, stage)


def _ignored(stage):
    weights = []
    for strategy in (NAMES[stage], "ddp"):
        make_trainer(strategy).fit(module := ignoring(), loader())
        weights.append(module.state_dict())
    assert_close(*weights)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_ignored_parameter_is_each_ranks_own(pool2, stage):
    pool2.run(_ignored, stage)


def _ignored_and_set_up_apart():
    weights = []
    for strategy in ("shardwise", "ddp"):
        fabric, module = make_fabric(strategy), ignoring()
        module.net._ddp_params_and_buffers_to_ignore = ["0.bias"]
        model, optimizer = fabric.setup_module(module.net), fabric.setup_optimizers(sgd(module))
        fabric.backward(square_loss(model, 0, this_rank()))
        optimizer.step()
        weights.append(module.state_dict())
    assert_close(*weights)


def test_an_ignored_parameter_in_an_optimizer_that_was_set_up_apart(pool2):
    pool2.run(_ignored_and_set_up_apart)


def _different_models():
    with pytest.raises(ValueError, match="different models"):
        make_fabric("shardwise").setup(nn.Linear(2, 2 + this_rank()))


def test_ranks_with_different_models(pool2):
    pool2.run(_different_models)
