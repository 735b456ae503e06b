"""Where weights and state lie, on the simulated accelerator. Its backend takes no CPU tensors."""

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import Callback

from shardwise.adapters.lightning.unified import ShardedStrategy
from tests.lightning_adapter.support import Net, PoolEnvironment, fit, quieten, sgd
from tests.lightning_adapter.test_checkpoints import Failing
from tests.lightning_adapter.test_stage_3 import Late, is_in_pieces
from tests.support import forks
from tests.support.pool import Pool
from tests.support.reference import assert_close, make_model


@pytest.fixture(scope="module")
def ranks():
    with Pool(2, "simccl", forks.LIGHTNING) as pool:
        yield pool


class Simulated(CPUAccelerator):
    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", 0)] * devices

    def setup_device(self, device):
        pass


class OnDevice(ShardedStrategy):
    """Lightning sends its own objects as CPU tensors, and these tests need none of them."""

    def broadcast(self, obj, src=0):
        return obj

    def model_to_device(self):
        assert is_in_pieces(self.model) == (self.stage == 3)
        super().model_to_device()


class Places(Callback):
    def __init__(self):
        self.state, self.weights = set(), set()

    def on_train_start(self, trainer, module):
        entries = trainer.optimizers[0].local_optimizer.state.values()
        self.state |= {entry["momentum_buffer"].device.type for entry in entries}
        self.weights |= {param.device.type for param in module.parameters()}


def trainer_for(strategy, *callbacks):
    quieten()
    options = {"max_epochs": 1, "barebones": True, "limit_val_batches": 0, "devices": 2}
    return lightning.Trainer(
        accelerator=Simulated(),
        strategy=strategy,
        plugins=[PoolEnvironment()],
        callbacks=list(callbacks),
        **options,
    )


def kept(module):
    """In a second fit it comes with state, which Lightning would move to the device."""
    return vars(module).setdefault("kept", sgd(module))


def on_cpu(seed):
    with torch.device("cpu"):  # the device has a generator of its own
        return make_model(seed)


def _under_ddp():
    return fit("ddp", Net, lambda: {"max_epochs": 3}).lightning_module.state_dict()


def _fit(module_class, options, path):
    places, module = Places(), module_class(kept, on_cpu)
    trainer = trainer_for(OnDevice(**options), places)
    trainer.fit(module)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    assert {param.device.type for param in module.parameters()} == {"cpu"}
    assert is_in_pieces(module) == (options["stage"] == 3)
    trainer.save_checkpoint(path)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, ckpt_path=path)
    assert places.weights == {"sim"}
    assert places.state == {"cpu" if options.get("offload_optimizer") else "sim"}
    return module.state_dict()


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (Net, {"stage": 3}),
        (Net, {"stage": 2, "offload_optimizer": True, "offload_gradients": True}),
        (
            Late,
            {
                "stage": 3,
                "offload_optimizer": True,
                "offload_parameters": True,
                "offload_gradients": True,
                "sharded_checkpoint": True,
            },
        ),
    ],
    ids=["stage3", "offload", "both"],
)
def test_only_shards_visit_the_device(ranks, pool2, tmp_path, module_class, options):
    weights = ranks.run(_fit, module_class, options, tmp_path / "run.ckpt")
    assert_close(weights, pool2.run(_under_ddp))


def _exception():
    module, trainer = Net(), trainer_for(OnDevice(stage=3), Failing())
    trainer.fit_loop.max_epochs = 2
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module)
    assert is_in_pieces(module) and "cpu" not in vars(module)
    assert {param.device.type for param in module.parameters()} == {"sim"}


def test_after_an_exception_the_shards_stay_where_they_are(ranks):
    ranks.run(_exception)
