"""The Trainer's strategy, for either distribution's `DDPStrategy`."""

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise import ShardedOptimizer
from shardwise.integration import Ranks, sync_module

from . import _dtensors, _folder, _foreign, _loading, _mesh, _model, _precision, _weights
from ._optimizers import for_clipping, let_schedulers_watch, repoint, require_disjoint
from ._replica import Replica
from ._strategy import Sharding

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy as Base
else:
    Base = object

# How long a rank that has raised waits for the others to save a checkpoint with it, where no
# sharded optimizer lets it ask whether they will.
SECONDS_AFTER_EXCEPTION = 30.0
# Kept on the user's optimizer, which `configure_optimizers` may return again to another Trainer.
_SUCCESSOR = "_sharded_by_trainer"


class TrainerSharding(Sharding, Base):
    """Replaces the optimizers of a fit by sharded ones, and above stage 1 DDP by a `Replica`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self._parallelize_fn is not None:
            raise TypeError(
                "parallelize_fn is for Fabric. Under the Trainer, parallelize the model in "
                "configure_model, over self.device_mesh."
            )
        is_local_sgd = isinstance(self._ddp_comm_state, PostLocalSGDState)
        if is_local_sgd or self._model_averaging_period is not None:
            raise ValueError(
                "Post-local SGD lets the ranks' weights differ, so its optimizers cannot be "
                "sharded. Use DDPStrategy."
            )
        hooks = (self._ddp_comm_hook, self._ddp_comm_wrapper, self._ddp_comm_state)
        if self.stage != 1 and any(hook is not None for hook in hooks):
            raise ValueError(
                f"ddp_comm_hook needs DistributedDataParallel, which stage {self.stage} does not "
                "use. Pass stage=1, or reduce_dtype=torch.bfloat16 to send gradients in 16 bits."
            )
        if self.stage == 1 and not self._ddp_kwargs.get("static_graph"):
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        self._replaced: list[tuple[Optimizer, ShardedOptimizer]] = []
        self._under_ddp: set[Tensor] = set()
        self._lacks_optimizer_states = False

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = self._converted(plugin)

    @property
    def _plugin(self) -> Any:
        return self.precision_plugin

    def setup_environment(self) -> None:
        self._is_launched = True
        self._follow_trainer()
        super().setup_environment()
        if (mesh := self._connect_mesh()) is not None and self.lightning_module is not None:
            self.lightning_module._device_mesh = mesh

    def _check_dtensors_allowed(self, cause: str) -> None:
        super()._check_dtensors_allowed(cause)
        if self._start_method != "popen":
            raise ValueError(
                f"{cause} cannot be combined with start_method={self._start_method!r}, whose "
                "launcher hands only rank 0's part of each weight back. Leave start_method out."
            )

    def _check_model(self, module: nn.Module) -> None:
        super()._check_model(module)
        if self._tensor_size > 1 and not _dtensors.dtensors_of(module):
            raise ValueError(
                f"tensor_parallel_size is {self._tensor_size}, but the model has no DTensor, so "
                "those ranks would repeat one another's work. In configure_model, call "
                f'parallelize_module with self.device_mesh["{_mesh.TENSOR}"], or drop the size.'
            )

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        if self._fills_meta:  # and not on the device, where the whole model may not fit
            with _model.meta_if(empty_init), self.precision_plugin.tensor_init_context():
                yield
        else:
            with super().tensor_init_context(empty_init):
                yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """As `ddp`'s, but "sum", which `self.log` asks for, counts each batch once.

        `ReduceOp.SUM` stays over all ranks, since Lightning compares it with their number.
        """
        is_sum = str(reduce_op).lower() == "sum"
        if group is None and is_sum and self._tensor_size > 1:
            group = self.device_mesh.get_group(_mesh.DATA)
        return super().reduce(tensor, group, reduce_op)

    def _follow_trainer(self) -> None:
        """Settle the options, with what the Trainer adds to a DeepSpeed config."""
        if self._deepspeed is not None and self.lightning_module is not None:
            trainer = self.lightning_module.trainer
            by_norm = trainer.gradient_clip_algorithm != "value"
            max_norm = (by_norm and trainer.gradient_clip_val) or 0.0
            self._deepspeed.follow_trainer(trainer.accumulate_grad_batches, max_norm)
            assert isinstance(self._plugin, _precision.DeepSpeedPrecision)
            self._plugin.max_norm_of_trainer = max_norm
        self._settle()

    @property
    def model_sharded_context(self) -> Callable[[], AbstractContextManager[Any]]:  # type: ignore[override]
        """The context around `configure_model`, which shards new parameters at stage 3.

        Other stages return Lightning's own, since `trainer.init_module` warns of any override.
        """
        return self._building if self.stage == 3 else super().model_sharded_context

    def setup(self, trainer: "Trainer") -> None:
        """Set up the model and the optimizers.

        With stage 3, DTensors or offload this replaces Lightning's `setup`, which would broadcast
        the full model and move offloaded state to the device.
        """
        assert self.lightning_module is not None
        self._follow_trainer()
        self._prepare(self.lightning_module)
        is_fitting = trainer.state.fn == "fit"
        if not (self._loads_parts or (is_fitting and self._options.offload_optimizer)):
            super().setup(trainer)
            return
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self._shard_weights(self.model)  # first, since the full model may not fit on the device
        self.model_to_device()
        if is_fitting:
            self.configure_ddp()
            self.setup_optimizers(trainer)
        else:
            sync_module(self.model, self._process_group)
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        assert self.model is not None
        if self.stage != 1:
            self.model = self._replicate(self.model)
        else:
            self._under_ddp = _trainable(self.model)
            super().configure_ddp()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Rebuild DDP after unfreezing: it averages only what was trainable when it was built."""
        super().on_train_batch_start(batch, batch_idx)
        if not isinstance(self.model, DistributedDataParallel):
            return
        trainable = _trainable(self.model)
        if trainable <= self._under_ddp:
            return
        # Parameters frozen since stay under DDP, or alternate freezing would rebuild it each batch.
        frozen = self._under_ddp - trainable
        for param in frozen:
            param.requires_grad_(True)
        self.model = self.lightning_module
        self.configure_ddp()
        for param in frozen:
            param.requires_grad_(False)

    def setup_optimizers(self, trainer: "Trainer") -> None:
        self._release_optimizers()
        assert self.lightning_module is not None
        if self._deepspeed is None:
            super().setup_optimizers(trainer)
        elif (configured := self._deepspeed.build_optimizer(self.lightning_module)) is not None:
            self.optimizers, self.lr_scheduler_configs = [configured], []
        else:
            # Under DeepSpeed, `configure_optimizers` finds the bare module in `trainer.model`.
            wrapper, self.model = self.model, self.lightning_module
            try:
                super().setup_optimizers(trainer)
            finally:
                self.model = wrapper
        require_disjoint(self.optimizers)
        if self.stage != 3:  # stage 3 recorded the model when it sharded the weights
            self._sharded.expect(self.lightning_module)
        self.optimizers = [self._replace(optimizer) for optimizer in self.optimizers]
        module = self.lightning_module
        is_stock = module.configure_gradient_clipping.__qualname__.startswith("LightningModule.")
        if trainer.gradient_clip_val or not (is_stock and module.automatic_optimization):
            self.optimizers = list(map(for_clipping, self.optimizers))
        if self._deepspeed is not None and self._replaced and not self.lr_scheduler_configs:
            types = importlib.import_module(f"{self._package}.utilities.types")
            schedulers = (self._deepspeed.build_scheduler(each) for each in self.optimizers)
            self.lr_scheduler_configs = [
                types.LRSchedulerConfig(each, interval="step") for each in schedulers if each
            ]

    def _replace(self, optimizer: Optimizer) -> Optimizer:
        if type(optimizer).__name__ == "_MockOptimizer":  # configure_optimizers returned None
            return optimizer
        earlier = vars(optimizer).get(_SUCCESSOR)
        sharded = self._sharded.shard_again(earlier) if earlier else self._sharded.shard(optimizer)
        if sharded is not optimizer:
            vars(optimizer)[_SUCCESSOR] = sharded
            self._replaced.append((optimizer, sharded))
            let_schedulers_watch(sharded)
            for config in self.lr_scheduler_configs:
                repoint(config.scheduler, optimizer, sharded)
        return sharded

    def _release_optimizers(self) -> None:
        """Close the sharded optimizers, which removes their hooks. They can still be saved."""
        while self._replaced:
            plain, sharded = self._replaced.pop()
            self._sharded.close(sharded)
            for config in self.lr_scheduler_configs:
                repoint(config.scheduler, sharded, plain)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        assert self.lightning_module is not None
        if isinstance(self.model, Replica) and not self.lightning_module.automatic_optimization:
            self.model.buffers_are_due = False  # as Lightning leaves DDP after a manual step
        return output

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._ddp_kwargs.get("find_unused_parameters") and "ready only once" in str(exception):
            exception.args = (
                f"{exception}\nAt stage 1 DDP looks for unused parameters, which rules out "
                "reentrant activation checkpointing. Use strategy='shardwise', or "
                "ShardedStrategy(stage=1, find_unused_parameters=False).",
            )

    def teardown(self) -> None:
        self._release_optimizers()
        self._under_ddp = set()
        if isinstance(self.model, Replica):
            self.model.averaging.close()
            self.model = self.lightning_module
        # This rank may be alone by now, so nothing here may need another.
        with ExitStack() as stack:
            module, optimizers = self.lightning_module, self._optimizers
            stack.callback(setattr, self, "_optimizers", optimizers)
            self._optimizers = [getattr(each, "local_optimizer", each) for each in optimizers]
            if module is not None and self._stays_on_device(module):
                vars(module)["cpu"] = lambda: module
                stack.callback(vars(module).pop, "cpu")
            super().teardown()

    def _stays_on_device(self, module: "LightningModule") -> bool:
        """Whether teardown must leave the model where it is.

        DTensors belong on their mesh's device. After an exception a move would gather a stage-3
        model, and on the meta device it would raise in that exception's place.
        """
        cannot_move = self.stage == 3 or bool(_model.on_meta_device(module))
        return bool(_dtensors.dtensors_of(module)) or (cannot_move and module.trainer.interrupted)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The model's entries for a checkpoint.

        A save calls this first, so after an exception it checks here that all ranks are saving.
        """
        assert self.lightning_module is not None
        if self.lightning_module.trainer.interrupted:
            operation = "Saving a checkpoint after an exception"
            can_ask = any(isinstance(each, ShardedOptimizer) for each in self.optimizers)
            timeout = None if can_ask else SECONDS_AFTER_EXCEPTION
            Ranks(operation, self._process_group).rendezvous(timeout)
        return self._entries_to_save(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {} if self.sharded_checkpoint else super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        filepath = self._path_to_save(filepath)
        with _foreign.replacing(filepath, self.is_global_zero):
            if self.sharded_checkpoint:
                self._save_folder(checkpoint, filepath, storage_options)
            else:  # hooks and callbacks may have added DTensors
                super().save_checkpoint(self._gathered(checkpoint), filepath, storage_options)

    def _save_folder(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        assert self.lightning_module is not None
        self._check_folder_can_be_saved(self.checkpoint_io, storage_options)
        rest, weights = dict(checkpoint), {}
        if "state_dict" in rest:
            weights["state_dict"] = _folder.Weights(self.lightning_module, rest.pop("state_dict"))
        saved = self.optimizers[: len(rest.get("optimizer_states", ()))]
        optimizers = {str(number): optimizer for number, optimizer in enumerate(saved)}
        _folder.save(filepath, weights, optimizers, self._gathered(rest), self._process_group)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        assert self.lightning_module is not None
        self._check_model(self.lightning_module)  # setup comes later
        checkpoint: dict[str, Any]
        if self._loads_parts and _weights.can_be_mapped(checkpoint_path, self.checkpoint_io):
            checkpoint = _weights.map_file(checkpoint_path, weights_only)
            _weights.copy_out(checkpoint, but=("state_dict", "optimizer_states"))
        elif not _folder.is_folder(checkpoint_path, self.checkpoint_io):
            checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        else:
            self.barrier()  # the `setup` hooks may take much longer on one rank
            contents = _loading.open_folder(checkpoint_path, weights_only, self._process_group)
            checkpoint = _loading.for_trainer(contents)
            if not self._loads_parts:
                _folder.read_weights(checkpoint)
        _foreign.name_fsdp_states(checkpoint, self.lightning_module)
        # Lightning looks for the loss scale under the name of the plugin's class.
        for name in checkpoint.keys() & {"FSDPPrecision", "MixedPrecision"}:
            if getattr(self.precision_plugin, "scaler", None) is not None:
                checkpoint.setdefault(type(self.precision_plugin).__qualname__, checkpoint[name])
        self._lacks_optimizer_states = "optimizer_states" not in checkpoint
        return checkpoint

    @property
    def lightning_restore_optimizer(self) -> bool:
        if self.load_full_weights and self._lacks_optimizer_states:
            warnings.warn(
                "The checkpoint has no optimizer state, so with load_full_weights=True the "
                "optimizer starts anew.",
                stacklevel=2,
            )
            return False
        return True

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self._materialize(self.lightning_module)  # setup comes later, and would overwrite the load
        entries = _folder.fill(self.lightning_module, checkpoint["state_dict"], self._process_group)
        with _dtensors.loading_whole(self.lightning_module):
            super().load_model_state_dict({**checkpoint, "state_dict": entries}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            _loading.load_optimizer(optimizer, state, self._process_group)


def _trainable(module: nn.Module) -> set[Tensor]:
    return {param for param in module.parameters() if param.requires_grad}
