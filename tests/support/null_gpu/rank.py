"""What runs inside a rank: its start, and the calls that a job makes to the null GPU."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_Locate = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
# torch, the null GPU, and what lies between the two in a rank's stack.
_UNINTERESTING = (
    *(
        os.path.dirname(file) + os.sep
        for file in (torch.__file__, multiprocessing.__file__, __file__)
    ),
    contextlib.__file__,
)
_FRAMES = 10


@functools.cache
def _stub():
    stub = ctypes.CDLL(None)
    stub.null_start.argtypes = c_char_p, c_int, c_int, c_bool, _Locate
    stub.null_use_memory.argtypes = c_long, c_void_p, c_size_t, c_bool, c_char_p
    stub.null_use_on_host.argtypes = c_void_p, c_size_t, c_bool, c_char_p
    stub.null_messages.restype = c_long
    return stub


@_Locate
def _locate(buffer, size):
    """Writes this thread's innermost frames outside torch, for the stub's log."""
    frame, places = sys._getframe(), []
    while frame and len(places) < _FRAMES:
        code = frame.f_code
        if not code.co_filename.startswith(_UNINTERESTING) and code.co_name[0] != "<":
            places.append(f"{Path(code.co_filename).name}:{frame.f_lineno} {code.co_name}")
        frame = frame.f_back
    text = " < ".join(places).encode()[: size - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))


def start(folder, rank, ranks, *, races, locations):
    """Connects this process to its job's folder. Returns the context to run the job in."""
    _stub().null_start(os.fsencode(folder), rank, ranks, races, _locate if locations else _Locate())
    # Whatever is read from the device is zero, which says "no" to `equal`. Checks that the ranks
    # agree ask it, so let them pass. It still runs, for its host wait.
    equal = torch.equal
    torch.equal = lambda a, b: equal(a, b) or (a.is_cuda and a.shape == b.shape)
    torch.backends.cudnn.enabled = False  # the stub does not replace it
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _MemoryUses() if races else contextlib.nullcontext()


def begin_step(name):
    """Everything that the report lists from here on has `name` as its `step`.

    To wait for an event of an earlier step does not count as a host wait.
    """
    _stub().null_begin_step()
    _stub().null_log(b"step", f"{name}\t{messages_sent()}".encode())


def messages_sent():
    """How many writes to sockets this process has made."""
    return _stub().null_messages()


def ddp(model, **options):
    """DistributedDataParallel, without the two exchanges whose values it would read back."""
    dist.Reducer._rebuild_buckets = lambda self: False
    return nn.parallel.DistributedDataParallel(model, init_sync=False, **options)


class _MemoryUses(TorchDispatchMode):
    """Tells the stub which memory each operator reads and writes. Autograd's threads inherit it."""

    # These launch no kernel, though their schemas do not say that they are views.
    _NO_KERNEL = frozenset(
        {"record_stream", "set_", "resize_", "_unsafe_view", "is_pinned", "is_set_to"}
        | {"is_same_size", "_has_compatible_shallow_copy_type", "_has_same_storage_numel"}
    )

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not all(each is torch.Tensor or issubclass(each, nn.Parameter) for each in types):
            return NotImplemented  # the subclass unwraps itself, and its operators come back here
        kwargs, schema = kwargs or {}, operator._schema
        name = schema.name.removeprefix("aten::")
        # The stub sees collectives by itself.
        if (
            operator.namespace != "aten"
            or operator.is_view
            or "empty" in name
            or name in self._NO_KERNEL
        ):
            return operator(*args, **kwargs)

        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        on_host = not any(map(_is_on_device, tree_leaves(given)))
        # Before the operator runs, since it may end by waiting for its stream.
        if not (name.endswith("_like") or name.startswith("new_")):
            for each in schema.arguments:
                writes = bool(each.alias_info and each.alias_info.is_write)
                _use(given.get(each.name), writes, name, on_host)
        result = operator(*args, **kwargs)
        if not schema.is_mutable:
            _use(result, True, name, on_host)
        return result


def _is_on_device(value):
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(value, torch.Tensor):
            return value.is_cuda
    return isinstance(value, torch.device) and value.type == "cuda"


def _use(value, writes, name, on_host):
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in tree_leaves(value):
            is_plain = type(tensor) is torch.Tensor or isinstance(tensor, nn.Parameter)
            if not is_plain or tensor.layout != torch.strided or not tensor.numel():
                continue
            # From its first element to its last, with any gaps between.
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            use = tensor.data_ptr(), (last + 1) * tensor.itemsize, writes, name.encode()
            if tensor.is_cuda:
                stream = torch.cuda.current_stream(tensor.device).cuda_stream
                _stub().null_use_memory(stream or tensor.device.index, *use)
            elif on_host:  # and not one end of a copy, which the stub sees by itself
                _stub().null_use_on_host(*use)
