"""Compiles the stub, once for each version of its source and of torch."""

import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[3]
_SOURCE = Path(__file__).resolve().with_name("stub")
_TORCH = Path(torch.__file__).parent
# The runtime's wheel lacks the compiler's headers that its own include. Triton's wheel has them.
_INCLUDES = ("nvidia/cu13/include", "triton/backends/nvidia/include")
_CALLERS = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
_REPLACED = re.compile(r" (cuda[A-Z]\w*|cu(?!File)[A-Z]\w*|cublas\w*|nccl\w*)")
# torch also opens the driver by this name, and then finds the stub loaded already.
_NAME = "libcuda.so.1"


@functools.cache
def library():
    """The path of the stub, for LD_PRELOAD."""
    if not (torch.version.cuda or "").startswith("13."):
        raise RuntimeError(
            f"The null GPU needs torch's build for CUDA 13, and this is {torch.__version__}. "
            "Run `make test-null-gpu`, which installs one."
        )
    digest = hashlib.sha256(torch.__version__.encode())
    for path in (Path(__file__), *sorted(_SOURCE.iterdir())):
        digest.update(path.read_bytes())
    built = ROOT / "build" / "null_gpu" / digest.hexdigest()[:12] / _NAME
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            _compile(Path(scratch)).replace(built)  # in one step, since runs may share the folder
    return built


def _compile(folder):
    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The null GPU's stub did not build:\n{done.stderr}")
        return done.stdout

    includes = [f"-isystem{_TORCH.parent / each}" for each in _INCLUDES]
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-fPIC"]
    run("g++", *flags, *includes, "-c", *_SOURCE.glob("*.cpp"))
    objects = list(folder.glob("*.o"))

    # Whatever else torch imports from these libraries succeeds and does nothing.
    imported = run("nm", "-D", "-u", *(_TORCH / f"lib/lib{name}.so" for name in _CALLERS))
    rest = set(_REPLACED.findall(imported)) - set(run("nm", "--defined-only", *objects).split())
    (folder / "rest.cpp").write_text(
        "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in sorted(rest))
    )
    linking = ["-shared", f"-Wl,-soname,{_NAME}", "-o", _NAME, "-ldl", "-pthread"]
    run("g++", "-fPIC", "rest.cpp", *objects, *linking)
    return folder / _NAME
