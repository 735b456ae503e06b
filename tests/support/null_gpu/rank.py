"""What runs inside a rank: its start, and the calls that a job makes to the null GPU."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.null_gpu.report import Report, read_logs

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
    stub.null_messages.restype = stub.null_host_waits.restype = c_long
    return stub


@_Locate
def _locate(buffer, size):
    """Writes this thread's innermost frames outside torch, for the stub's log."""
    frame, places = sys._getframe(), []
    while frame and len(places) < _FRAMES:
        code = frame.f_code
        # In autograd's thread, a function of torch's own may be all that there is.
        is_outermost = frame.f_back is None and not places and code.co_filename != __file__
        if is_outermost or not code.co_filename.startswith(_UNINTERESTING):
            places.append(f"{Path(code.co_filename).name}:{frame.f_lineno} {code.co_name}")
        frame = frame.f_back
    text = " < ".join(places).encode()[: size - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))


def start(folder, rank, ranks, *, races, locations):
    """Connects this process to its job's folder. Returns the context to run the job in."""
    os.environ["NULL_GPU_FOLDER"] = str(folder)
    _stub().null_start(os.fsencode(folder), rank, ranks, races, _locate if locations else _Locate())
    # Whatever is read from the device is zero, which says "no" to `equal`. Checks that the ranks
    # agree ask it, so let them pass. It still runs, for its host wait.
    equal = torch.equal
    torch.equal = lambda a, b: equal(a, b) or (a.is_cuda and a.shape == b.shape)
    # DDP would read its peers' shapes, and its new order of buckets, back from the device.
    dist._verify_params_across_processes = lambda *args: None
    dist.Reducer._rebuild_buckets = lambda self: False
    torch.backends.cudnn.enabled = False  # the stub does not replace it
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _MemoryUses() if races else contextlib.nullcontext()


def is_active():
    """Whether this process runs on the null GPU."""
    return hasattr(ctypes.CDLL(None), "null_start")


def begin_step(name):
    """Everything that the report lists from here on has `name` as its `step`.

    To wait for an event of an earlier step does not count as a host wait.
    """
    _stub().null_begin_step()
    _stub().null_log(b"step", f"{name}\t{messages_sent()}".encode())


def report_so_far():
    """What all ranks have done until now, for a job that steers by it."""
    return Report(read_logs(os.environ["NULL_GPU_FOLDER"], dist.get_world_size()))


def host_waits():
    """How often this process has waited for the device."""
    return _stub().null_host_waits()


def messages_sent():
    """How many writes to sockets this process has made."""
    return _stub().null_messages()


class _MemoryUses(TorchDispatchMode):
    """Tells the stub which memory each operator reads and writes. Autograd's threads inherit it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if FakeTensor in types:  # on which DTensor works out its results' shapes
            return operator(*args, **kwargs or {})
        if not all(map(_is_plain, types)):
            return NotImplemented  # the subclass unwraps itself, and its operators come back here
        kwargs, kernel = kwargs or {}, _kernel_of(operator)
        if kernel is None:
            return operator(*args, **kwargs)
        given = dict(zip(kernel.arguments, args, strict=False)) | kwargs
        # Before the operator runs, since it may end by waiting for its stream.
        _use(kernel.name, [(given.get(name), writes) for name, writes in kernel.uses])
        result = operator(*args, **kwargs)
        if kernel.writes_result:
            _use(kernel.name, [(result, True)])
        return result


class _Kernel(NamedTuple):
    name: bytes
    arguments: list[str]
    # The arguments whose memory it uses, each with whether it writes there.
    uses: list[tuple[str, bool]]
    writes_result: bool


# These launch no kernel, though their schemas do not say that they are views.
_NO_KERNEL = {
    *("record_stream", "set_", "resize_", "_unsafe_view", "is_pinned", "is_set_to"),
    *("is_same_size", "_has_compatible_shallow_copy_type", "_has_same_storage_numel"),
}


@functools.cache
def _kernel_of(operator):
    """None if it uses no memory, or is a collective, which the stub sees by itself."""
    schema = operator._schema
    name = schema.name.removeprefix("aten::")
    if operator.namespace != "aten" or operator.is_view or "empty" in name or name in _NO_KERNEL:
        return None
    reads_only_shapes = name.endswith("_like") or name.startswith("new_")
    uses = [
        (each.name, bool(each.alias_info and each.alias_info.is_write))
        for each in schema.arguments
        if "Tensor" in str(each.type) and not reads_only_shapes
    ]
    arguments = [each.name for each in schema.arguments]
    return _Kernel(name.encode(), arguments, uses, not any(writes for _, writes in uses))


def _is_plain(kind):
    return kind is torch.Tensor or issubclass(kind, nn.Parameter)


def _tensors(value):
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif _is_plain(type(value)) and value.layout == torch.strided and value.numel():
        yield value


def _use(name, values):
    with torch._C.DisableTorchFunction():
        uses = [(tensor, writes) for value, writes in values for tensor in _tensors(value)]
        on_host = not any(tensor.is_cuda for tensor, _ in uses)
        for tensor, writes in uses:
            use = tensor.data_ptr(), _extent(tensor), writes, name
            if tensor.is_cuda:
                device = tensor.get_device()
                _stub().null_use_memory(torch._C._cuda_getCurrentRawStream(device) or device, *use)
            elif on_host:  # and not one end of a copy, which the stub sees by itself
                _stub().null_use_on_host(*use)


def _extent(tensor):
    """The bytes from its first element to its last, with any gaps between."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
