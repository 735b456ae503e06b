"""Fork servers, which import torch or a framework once for all the processes that tests start."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import socket
import traceback
from multiprocessing import connection, forkserver
from unittest import mock


def _begin(target, *args):
    gc.enable()
    target(*args)


def _serve(names, env, listener, alive):
    gc.disable()  # imports make many objects and little garbage
    os.environ.update(env)
    for name in names:
        with contextlib.suppress(ImportError):  # the test that needs it will say so
            module, _, function = name.partition(":")
            found = importlib.import_module(module)
            if function:
                getattr(found, function)()
    gc.freeze()  # a collection would search all that is imported, and copy its pages
    forkserver.main(listener.detach(), alive.fileno(), [])


def _has_cuda():
    import torch  # not above, since a server imports this module before it stops the collector

    return torch.cuda.is_available()


def seed_without_a_trace():
    """`torch.manual_seed` formats the stack, to show it should seeding a GPU fail later."""
    import torch

    for device in torch.cuda, torch.xpu, torch.mtia:
        device.traceback = mock.Mock(wraps=traceback, format_stack=list)


def remember_packages():
    """Accelerate parses a package's metadata each time that it asks whether it is installed."""
    from accelerate.utils import imports

    imports._is_package_available = functools.cache(imports._is_package_available)


def remember_entry_points():
    """Each new Trainer or Fabric reads the metadata of every package, to look for callbacks."""
    for package in "lightning.fabric", "lightning_fabric":
        registry = importlib.import_module(f"{package}.utilities.registry")
        if hasattr(registry, "entry_points"):
            registry.entry_points = functools.cache(registry.entry_points)


class Server(forkserver.ForkServer):
    """One of multiprocessing's fork servers. It starts on first use, and ends with this process.

    It forks from `parent`, and then goes through `names`: it imports each "module" and calls each
    "module:function". `env` is for the variables that they read meanwhile.
    """

    def __init__(self, parent, *names, env=None):
        super().__init__()
        self._parent, self._names, self._env = parent, names, env or {}
        self._process = None

    def ensure_running(self):
        if self._process is not None and self._process.is_alive():
            return
        self._forkserver_address = connection.arbitrary_address("AF_UNIX")
        theirs, self._alive = multiprocessing.Pipe(duplex=False)
        self._forkserver_alive_fd = self._alive.fileno()
        with socket.socket(socket.AF_UNIX) as listener, theirs:
            listener.bind(self._forkserver_address)
            listener.listen()
            if self._parent is None:
                self._process = multiprocessing.get_context("spawn").Process(
                    target=_serve, args=(self._names, self._env, listener, theirs), daemon=True
                )
                self._process.start()
            else:
                # An import may start CUDA, which no forked process could then use.
                names = () if _has_cuda() else self._names
                self._process = self._parent.start(
                    _serve, names, self._env, listener, theirs, daemon=True
                )

    def start(self, target, *args, daemon=False):
        """A new process, which calls `target(*args)`."""
        self.ensure_running()
        process = multiprocessing.get_context("forkserver").Process(
            target=_begin, args=(target, *args), daemon=daemon
        )
        # multiprocessing has no way to choose among servers.
        with mock.patch.object(forkserver, "connect_to_new_process", self.connect_to_new_process):
            process.start()
        return process


_BARE = Server(None, "torch", "torch._dynamo", "pytest", "psutil", env={"OMP_NUM_THREADS": "1"})
TORCH = Server(
    _BARE,
    # What torch would import in each process at the first save or `torch.compile`.
    "torch.distributed.checkpoint._fsspec_filesystem",
    "torch.distributed.optim",
    "torch.distributed.run",
    "torch.distributed.tensor.experimental",
    "torch.utils.serialization",
    "torch._subclasses.schema_check_mode",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "shardwise",
    "shardwise._checkpoint.load",
    "shardwise._checkpoint.save",
    "tests.core.pair",
    "tests.support.forks:seed_without_a_trace",
    "tests.support.launch",
    "tests.support.pool",
)
DEEPSPEED = Server(TORCH, "deepspeed", env={"DS_ACCELERATOR": "cpu"})
LIGHTNING = Server(
    TORCH,
    "lightning",
    "pytorch_lightning",
    "jsonargparse",
    "omegaconf",
    "s3fs",
    "tests.support.forks:remember_entry_points",
)
TRANSFORMERS = Server(
    TORCH,
    "transformers.trainer",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "t5", "mixtral")),
    "transformers.models.switch_transformers.modeling_switch_transformers",
    "peft.tuners.lora.bnb",
    env={"HF_HUB_OFFLINE": "1"},
)
# Accelerate imports DeepSpeed, if it is installed, whenever it unwraps a model.
ACCELERATE = Server(TRANSFORMERS, "deepspeed", "tests.support.forks:remember_packages")
