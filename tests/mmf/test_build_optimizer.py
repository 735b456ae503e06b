"""One process: what a config builds, and what it refuses."""

import copy
import math
import sys

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import shardwise
from shardwise.adapters.mmf import build_optimizer, clip_gradients, registry
from tests.support.reference import assert_close, make_model, square_loss

TORCH_NAMES = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and name != "Optimizer"
]


def config_for(name="SGD", **section):
    return {"optimizer": {"type": name, "params": {"lr": 0.1}, **section}}


class Grouped(nn.Linear):
    def __init__(self, choose):
        super().__init__(3, 2)
        self.choose = choose

    def get_optimizer_parameters(self, config):
        return self.choose(self, config)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_every_torch_optimizer_by_its_name_in_any_case(name):
    for spelling in (name, name.lower()):
        optimizer = build_optimizer(nn.Linear(3, 2, bias=False), config_for(spelling))
        assert type(optimizer) is getattr(torch.optim, name)
        assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_values_are_read_as_they_were_meant(kind):
    params = {"lr": "${rate}", "eps": "1e-8", "betas": [0, "0.9"], "amsgrad": "no", "fused": "yes"}
    config = {"rate": "5e-5", **config_for("AdamW", params=params, enable_state_sharding="false")}
    before = copy.deepcopy(config)
    optimizer = build_optimizer(make_model(), kind(config))
    assert type(optimizer) is torch.optim.AdamW
    read = [optimizer.defaults[key] for key in params]
    assert repr(read) == repr([5e-5, 1e-8, (0.0, 0.9), False, True])
    assert config == before


def test_the_unsharded_optimizer_takes_both_spellings_of_zero_grad():
    model = make_model()
    optimizer = build_optimizer(model, config_for())
    square_loss(model, 0, 0).backward()
    optimizer.zero_grad(set_grads_to_None=False)
    assert not model[0].weight.grad.any()


def test_missing_params_are_pointed_out():
    with pytest.warns(UserWarning, match="no optimizer.params"):
        optimizer = build_optimizer(make_model(), {"optimizer": {"type": "Adam"}})
    assert optimizer.defaults["lr"] == 1e-3


@pytest.mark.parametrize("backend", ["shardwise", "torch", "fairscale"])
def test_one_process_trains_and_says_that_nothing_is_sharded(backend):
    model, reference = make_model(), make_model()
    config = config_for("Adam", enable_state_sharding=True, sharding={"backend": backend})
    with pytest.warns(UserWarning, match="nothing is sharded"):
        optimizer = build_optimizer(model, config)
    for net, stepper in [
        (model, optimizer),
        (reference, torch.optim.Adam(reference.parameters(), 0.1)),
    ]:
        square_loss(net, 0, 0).backward()
        stepper.step()
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert isinstance(optimizer, shardwise.ShardedOptimizer) == (backend == "shardwise")


@pytest.mark.parametrize("backend", ["shardwise", "torch"])
def test_the_flag_under_torchrun_needs_a_process_group(backend, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = config_for(enable_state_sharding=True, sharding={"backend": backend})
    with pytest.raises(RuntimeError, match="init_process_group"):
        build_optimizer(make_model(), config)


def test_without_fairscale_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    config = config_for(enable_state_sharding=True, sharding={"backend": "fairscale"})
    with pytest.raises(ImportError, match="pip install fairscale"):
        build_optimizer(make_model(), config)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": None}, "no optimizer.type"),
        ({"type": "AdamWW"}, "Did you mean 'AdamW'"),
        ({"lr": 0.1}, "Unknown option optimizer.lr"),
        ({"enable_state_shardin": True}, "Did you mean 'enable_state_sharding'"),
        ({"params": {"momentun": 0.9}}, "Did you mean 'momentum'"),
        ({"params": {"lr": "0,1"}}, "optimizer.params.lr must be a number"),
        ({"params": {"lr": "${rate}"}}, "optimizer.params.lr cannot be resolved"),
        ({"params": {"nesterov": "maybe"}}, "true or false"),
        ({"params": [0.1]}, "optimizer.params must be a mapping"),
        ({"type": "Adam", "params": {"betas": 0.9}}, r"list like \[0.9, 0.999\]"),
        ({"type": "adam_w", "params": {"lr": -1}}, "lr must be 0 or more"),
        ({"stage": 3}, "as optimizer.sharding.stage"),
        (
            {
                "enable_state_sharding": True,
                "sharding": {"backend": "torch", "offload_optimizer": True},
            },
            "torch backend cannot honour optimizer.sharding.offload_optimizer",
        ),
        ({"sharding": {"offload_gradients": True, "stage": 1}}, "stage to be 2 or 3"),
        ({"sharding": {"offload_gradients": 1, "reduce_in_step": 1}}, "without reduce_in_step"),
        ({"sharding": {"bucket_cap": 1}}, "Did you mean 'bucket_cap_mb'"),
        ({"sharding": {"backend": "farscale"}}, "Did you mean 'fairscale'"),
        ({"sharding": {"reduce_dtype": "int8"}}, "float16, bfloat16 or float32"),
        ({"sharding": {"max_grad_norm": -1}}, "cannot be negative"),
        (
            {"enable_state_sharding": True, "sharding": {"backend": "torch", "stage": 2}},
            "torch backend cannot honour optimizer.sharding.stage",
        ),
    ],
)
def test_a_bad_section_is_named(section, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(make_model(), config_for(**section))


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_a_misplaced_flag_is_refused_but_a_reference_to_the_flag_is_not(kind):
    config = {**config_for(enable_state_sharding=False), "training": {"enable_state_sharding": "1"}}
    with pytest.raises(ValueError, match=r"training\.enable_state_sharding, which nothing reads"):
        build_optimizer(make_model(), kind(config))
    config["training"]["enable_state_sharding"] = "${optimizer.enable_state_sharding}"
    assert type(build_optimizer(make_model(), kind(config))) is torch.optim.SGD


@pytest.mark.parametrize(
    "sharding", [{"stage": 3}, {"offload_optimizer": True}, {"offload_gradients": True}], ids=str
)
def test_savings_without_the_flag_are_pointed_out(sharding):
    with pytest.warns(UserWarning, match="Stage 3 and offload need"):
        build_optimizer(make_model(), config_for(sharding=sharding))


@pytest.mark.filterwarnings("error")
def test_one_process_can_offload():
    config = config_for("Adam", enable_state_sharding=True, sharding={"offload_optimizer": True})
    model = make_model()
    optimizer = build_optimizer(model, config)
    model(torch.ones(7)).sum().backward()
    optimizer.step()
    report = optimizer.memory_report()
    assert report.host.state > report.sharded.state


def test_one_process_is_told_that_it_offloads_no_gradients():
    config = config_for(enable_state_sharding=True, sharding={"offload_gradients": True})
    with pytest.warns(UserWarning, match="only one process"):
        build_optimizer(make_model(), config)


def test_masters_without_the_flag_are_pointed_out():
    with pytest.warns(UserWarning, match="master_weights needs"):
        build_optimizer(make_model().bfloat16(), config_for(sharding={"master_weights": True}))


@pytest.mark.parametrize(
    "wrap", [lambda model: model, nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m))]
)
def test_the_model_chooses_its_groups(wrap):
    def choose(model, config):
        params = config.optimizer.params
        return [
            {"params": iter([model.weight]), "lr": params.lr / 2, "betas": params.betas},
            {"params": model.bias},
        ]

    model = Grouped(choose)
    config = config_for("Adam", params={"lr": "1e-1", "betas": [0.5, 0.6]})
    first, second = build_optimizer(wrap(model), config).param_groups
    assert (first["params"], second["params"]) == ([model.weight], [model.bias])
    assert (first["lr"], second["lr"]) == (0.05, 0.1)
    assert type(first["betas"]) is list


def test_a_parameter_left_out_is_an_error_unless_allowed_or_frozen():
    model = Grouped(lambda model, config: [model.weight])
    with pytest.raises(ValueError, match=r"bias\. .*allow_unused_parameters"):
        build_optimizer(model, config_for())
    allowed = build_optimizer(model, config_for(allow_unused_parameters=True))
    model.bias.requires_grad_(False)
    assert allowed.param_groups == build_optimizer(model, config_for()).param_groups


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda model, config: [], ValueError, "no parameters"),
        (lambda model, config: None, TypeError, "not NoneType"),
        (lambda model, config: set(model.parameters()), TypeError, "fixed order"),
        (lambda model, config: [{"params": set(model.parameters())}], TypeError, "must be a list"),
        (lambda model, config: [{"param": model.weight}], TypeError, "the key 'params'"),
    ],
)
def test_bad_groups_are_named(choose, error, message):
    with pytest.raises(error, match=message):
        build_optimizer(Grouped(choose), config_for())


def test_a_registered_class_judges_its_own_arguments():
    @registry.register_optimizer("own")
    class Own(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1, limit=1.0, stops=(1, 2)):
            super().__init__(params, {"lr": lr, "limit": limit, "stops": stops})

    params = {"lr": "1e-2", "limit": None, "stops": [1, 2, 3]}
    optimizer = build_optimizer(make_model(), config_for("own", params=params))
    assert registry.get_optimizer_class("own") is type(optimizer) is Own
    assert optimizer.defaults == {**params, "lr": 0.01}
    assert registry.get_optimizer_class("absent") is None


def test_a_registered_name_cannot_shadow_a_torch_one():
    with pytest.warns(UserWarning, match="always means torch.optim.Rprop"):
        registry.register_optimizer("Rprop")(torch.optim.SGD)
    assert type(build_optimizer(make_model(), config_for("Rprop"))) is torch.optim.Rprop


def test_user_dir_is_imported(tmp_path):
    config = {**config_for("from_user_dir"), "env": {"user_dir": str(tmp_path / "my_plugins")}}
    with pytest.raises(FileNotFoundError, match=r"env\.user_dir"):
        build_optimizer(make_model(), config)
    (tmp_path / "my_plugins").mkdir()
    (tmp_path / "my_plugins" / "__init__.py").write_text(
        "import torch\nfrom shardwise.adapters.mmf import registry\n"
        "registry.register_optimizer('from_user_dir')(torch.optim.ASGD)\n"
    )
    assert type(build_optimizer(make_model(), config)) is torch.optim.ASGD


@pytest.mark.parametrize("correct_bias", [True, False])
def test_adam_w_follows_the_rule_of_old_transformers(correct_bias):
    model = nn.ParameterList([torch.ones((), dtype=torch.float64)])
    params = {"lr": 0.1, "eps": 0.01, "weight_decay": 0.5, "correct_bias": correct_bias}
    optimizer = build_optimizer(model, config_for("adam_w", params=params))
    weight, mean, square = 1.0, 0.0, 0.0
    for step, grad in enumerate([0.3, -0.2, 0.0], start=1):
        model[0].grad = torch.full_like(model[0], grad)
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        correction = math.sqrt(1 - 0.999**step) / (1 - 0.9**step) if correct_bias else 1
        weight = (weight - 0.1 * correction * mean / (math.sqrt(square) + 0.01)) * (1 - 0.1 * 0.5)
        assert model[0].item() == pytest.approx(weight, rel=1e-12)


def test_the_skipping_variant_leaves_only_wholly_zero_gradients_alone():
    model = nn.ParameterList([torch.ones(2), torch.ones(2)])
    config = config_for("adam_w_skip_params_with_zero_grad", params={"weight_decay": 1})
    optimizer = build_optimizer(model, config)
    model[0].grad, model[1].grad = torch.zeros(2), torch.tensor([0.0, 1.0])
    optimizer.step()
    assert model[0].tolist() == [1, 1]
    assert model[1].tolist() == pytest.approx([0.999, 0.998], abs=1e-5)
    assert model[0] not in optimizer.state


def with_gradient_of_norm_5():
    model = nn.ParameterList([torch.zeros(2)])
    model[0].grad = torch.tensor([3.0, 4.0])
    return model, build_optimizer(model, config_for())


def test_clipping_allows_for_the_loss_scale_and_logs_the_norm():
    class Writer(list):
        def add_scalars(self, values, step):
            self.append((values, step))

    model, optimizer = with_gradient_of_norm_5()
    writer = Writer()
    config = {"training": {"clip_gradients": True, "max_grad_l2_norm": "5e-1"}}
    assert clip_gradients(model, optimizer, 7, writer, config, scale=2) == 5
    assert_close(model[0].grad, torch.tensor([0.6, 0.8]))
    assert writer == [({"grad_norm": 5}, 7)]


@pytest.mark.parametrize(
    "training",
    [
        {},
        {"clip_gradients": "false", "max_grad_l2_norm": 1},
        {"clip_gradients": True, "max_grad_l2_norm": None},
        {"clip_gradients": True, "max_grad_l2_norm": 0},
    ],
)
def test_clipping_can_be_off(training):
    model, optimizer = with_gradient_of_norm_5()
    assert clip_gradients(model, optimizer, 0, None, {"training": training}) is None
    assert model[0].grad.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("training", "error", "message"),
    [
        ({"clip_gradients": True}, ValueError, "no training.max_grad_l2_norm"),
        ({"max_grad_l2_norm": -1}, ValueError, "or more"),
        ({"max_grad_l2_norm": 1, "clip_norm_mode": "question"}, NotImplementedError, "'all'"),
    ],
)
def test_bad_clipping_is_named(training, error, message):
    with pytest.raises(error, match=message):
        clip_gradients(*with_gradient_of_norm_5(), 0, None, {"training": training})


@pytest.mark.parametrize("call", ["plain", "closure", "closure by keyword", "scaler"])
def test_max_grad_norm_clips_with_the_flag_off_too(call):
    model = nn.ParameterList([torch.zeros(2)])
    config = config_for(params={"lr": 1, "fused": True}, sharding={"max_grad_norm": 1})
    optimizer = build_optimizer(model, config)
    scaler = torch.amp.GradScaler("cpu", enabled=call == "scaler")

    def backward():
        scaler.scale(model[0] @ torch.tensor([3.0, 4.0])).backward()

    if call == "closure":
        optimizer.step(backward)
    elif call == "closure by keyword":
        optimizer.step(closure=backward)
    else:
        backward()
        scaler.step(optimizer)
    assert_close(model[0].data, torch.tensor([-0.6, -0.8]))
