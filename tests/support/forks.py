"""Fork servers, which import torch or a framework once for all the processes that tests start."""

import gc
import multiprocessing
import os
from multiprocessing import forkserver
from unittest import mock

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = ["torch", "torch._dynamo", "pytest"]
# What torch would import in each process at the first save or `torch.compile`.
_ON_FIRST_USE = [
    "torch.distributed.checkpoint",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
]


def _begin(target, *args):
    gc.freeze()  # a collection would search all that the server imported, and copy its pages
    target(*args)


class Server:
    """One of multiprocessing's fork servers. It starts on first use, and ends with this process.

    `env` is for the variables that `frameworks` read when they are imported.
    """

    def __init__(self, *frameworks, env=None):
        self._frameworks, self._env = frameworks, env or {}
        self._server = forkserver.ForkServer()

    def start(self, target, *args):
        """A new process, which calls `target(*args)`."""
        # Their import may start CUDA, which no forked process could then use.
        more = [] if torch.cuda.is_available() else [*_ON_FIRST_USE, *self._frameworks]
        self._server.set_forkserver_preload([*_ALWAYS, *more])
        process = _CONTEXT.Process(target=_begin, args=(target, *args))
        with (
            mock.patch.dict(os.environ, self._env, OMP_NUM_THREADS="1"),
            # multiprocessing has no way to choose among servers.
            mock.patch.object(
                forkserver, "connect_to_new_process", self._server.connect_to_new_process
            ),
        ):
            process.start()
        return process


TORCH = Server()
DEEPSPEED = Server("deepspeed", env={"DS_ACCELERATOR": "cpu"})
LIGHTNING = Server("lightning", "pytorch_lightning")
TRANSFORMERS = Server(
    "transformers.trainer",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "t5", "mixtral")),
    "peft",
    env={"HF_HUB_OFFLINE": "1"},
)
