"""A simulated accelerator, "sim", and its backend, "simccl", to check CUDA code without a GPU.

Operators run their CPU kernels at once on host memory, so values are real. What CUDA would
refuse raises, and what would stall the host or race between streams is counted. `install()`
cannot be undone and makes "sim" torch's accelerator: call it in test ranks only.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# Bound now, so that a test which takes gloo from the library leaves simccl working.
_GLOO = dist.ProcessGroupGloo
# Their CPU kernels never read the data, so they take sim tensors as they are.
_DIRECT = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "is_set_to", "set_.source_Tensor", "set_.source_Storage"),
    "set_.source_Storage_storage_offset",
}
_NATIVE = {"empty.memory_format", "empty_strided", "set_", "record_stream"}
# Their generic kernels would look for a device-specific one.
_GENERIC = {"copy_", "convolution", "convolution_backward"}


@functools.cache
def _extension():
    from torch.utils import cpp_extension

    source = Path(__file__).resolve().with_suffix(".cpp")
    # Checkouts and torch versions share the cache, and must not rebuild each other's copy.
    key = hashlib.sha256(f"{source} {torch.__file__} {torch.__version__}".encode()).hexdigest()
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, f"simulated_device_{key[:8]}")
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])  # ninja
    with open(folder / "flock", "w") as lock, mock.patch.dict(os.environ, PATH=path):
        # torch's own lock outlives a killed rank, and every later load would wait for it forever.
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        return cpp_extension.load(folder.name, [str(source)], ["-O0"], build_directory=str(folder))


@functools.cache
def build():
    """Compiles the extension, unless it is cached, without loading it into this process."""
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['_extension']()"
    subprocess.run([sys.executable, "-c", code, __file__], check=True)


@functools.cache
def install():
    """Call this before the first backward pass, which fixes autograd's set of device threads."""
    torch.utils.rename_privateuse1_backend("sim")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    on_cpu = {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_kernel(name, "CPU")
    }
    aliased = (on_cpu | _GENERIC) - _DIRECT - _NATIVE - {"native_dropout"}
    _extension().register_kernels(list(_DIRECT), list(aliased))
    torch.library.impl("aten::native_dropout", "PrivateUse1", _dropout)
    torch.Tensor.__setitem__ = _set_item
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    dist.Backend.register_backend("simccl", _create_backend, devices=["sim"])


def host_waits():
    """How often CUDA would have made the host wait so far."""
    return _extension().counts()[0]


def races():
    """How many operators used memory whose last write their stream had not waited for."""
    return _extension().counts()[1]


def begin_step():
    """Events recorded so far count as finished from now on; later ones as still pending."""
    _extension().begin_step()


@contextlib.contextmanager
def without_float64():
    """Creating a float64 sim tensor raises TypeError, as on MPS."""
    before = _extension().allow_float64(False)
    try:
        yield
    finally:
        _extension().allow_float64(before)


def _dropout(tensor, p, train):
    # The CPU kernel takes no generator, so it would draw from the host's.
    p = 0 if train is False else p
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - p)
    return tensor * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _set_item(tensor, index, value):
    # torch keeps the number on the host for CUDA alone, which is why `x[0] = 1` waits there.
    if isinstance(value, int | float | complex) and tensor.device.type == "sim":
        value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
    torch._C.TensorBase.__setitem__(tensor, index, value)


def _create_backend(store, rank, size, timeout):
    return _extension().Simccl(_GLOO(store, rank, size, timeout))


def _index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    return torch.accelerator.current_device_index() if device is None else device


@contextlib.contextmanager
def _on_stream(stream):
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        before = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def _device_module():
    accelerator = torch.accelerator

    def generator(device=None):
        return _extension().generator(_index(device))

    module = types.ModuleType("torch.sim")
    vars(module).update(
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_on_stream,
        set_stream=accelerator.set_stream,
        current_stream=lambda device=None: accelerator.current_stream(_index(device)),
        default_stream=lambda device=None: torch.Stream(
            0, _index(device), int(torch._C._autograd.DeviceType.PrivateUse1)
        ),
        device=lambda device: accelerator.device_index(_index(device)),
        current_device=accelerator.current_device_index,
        set_device=lambda device: accelerator.set_device_index(_index(device)),
        device_count=lambda: 2,
        synchronize=lambda device=None: accelerator.synchronize(_index(device)),
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        get_rng_state=lambda device=None: generator(device).get_state(),
        set_rng_state=lambda new_state, device=None: generator(device).set_state(new_state),
        manual_seed=lambda seed: generator().manual_seed(seed),
        manual_seed_all=lambda seed: [generator(index).manual_seed(seed) for index in (0, 1)],
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
