"""The core needs torch and numpy alone, and a missing optional package names its fix."""

import ast
import json
import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest

import shardwise

ROOT = Path(__file__).parents[1]
FRAMEWORKS = [
    *("accelerate", "bagua", "deepspeed", "fairscale", "lightning", "lightning_fabric", "mmf"),
    *("omegaconf", "pytorch_lightning", "torch_xla", "transformers"),
]
OPTIONAL = [*FRAMEWORKS, "hjson", "safetensors", "tqdm", "yaml"]
STAND_ALONE = ["bagua", "cli", "deepspeed", "fairscale", "torch_zero", "xla"]

_PRELUDE = """
import contextlib, importlib, io, json, pkgutil, sys

found = {}

def import_all(name):
    module = importlib.import_module(name)
    for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if inner.name not in ("adapters", "__main__"):
            import_all(f"{name}.{inner.name}")

def attempt(label, action, *arguments, **keywords):
    try:
        action(*arguments, **keywords)
        found[label] = None
    except ImportError as error:
        found[label] = str(error)
"""

_WITH_EVERYTHING = """
def loaded():
    return sorted({name.partition(".")[0] for name in sys.modules})

import_all("shardwise")
found["core"] = loaded()
found["adapters"] = [name for name in sys.modules if name.startswith("shardwise.adapters")]
for name in STAND_ALONE:
    import_all(f"shardwise.adapters.{name}")
found["stand-alone"] = loaded()

sys.modules["accelerate"] = None
attempt("accelerate", importlib.import_module, "shardwise.adapters.transformers")
del sys.modules["accelerate"]

sys.modules["fairscale"] = None
import torch
from shardwise.adapters.mmf import build_optimizer
section = {"type": "SGD", "params": {"lr": 0.1}, "enable_state_sharding": True}
config = {"optimizer": {**section, "sharding": {"backend": "fairscale"}}}
attempt("fairscale", build_optimizer, torch.nn.Linear(2, 2), config)
"""

_WITH_NOTHING = """
sys.modules.update(dict.fromkeys(OPTIONAL))  # None makes an import fail
import torch

import_all("shardwise")
for name in STAND_ALONE:
    import_all(f"shardwise.adapters.{name}")
import shardwise
from shardwise.adapters import bagua, cli, deepspeed, fairscale, torch_zero, xla

config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}
builders = {
    "core": lambda model: shardwise.ShardedOptimizer(model.parameters(), torch.optim.SGD),
    "bagua": lambda model: bagua.fuse_optimizer(torch.optim.SGD(model.parameters())),
    "deepspeed": lambda model: deepspeed.initialize(model=model, config=config)[1],
    "fairscale": lambda model: fairscale.OSS(model.parameters()),
    "torch_zero": lambda m: torch_zero.ZeroRedundancyOptimizer(m.parameters(), torch.optim.SGD),
    "xla": lambda model: xla.ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD),
}
found["trains"] = {}
for name, build in builders.items():
    model = torch.nn.Linear(2, 2)
    before, optimizer = model.bias.tolist(), build(model)
    model.bias.sum().backward()
    optimizer.step()
    found["trains"][name] = model.bias.tolist() != before

for package, adapter in [("omegaconf", "mmf"), ("lightning",) * 2, ("transformers",) * 2]:
    attempt(package, importlib.import_module, f"shardwise.adapters.{adapter}")

with open("commented.json", "w") as file:
    file.write('{"train_batch_size": 1}  // not strict JSON')
attempt("hjson", deepspeed.initialize, model=model, config="commented.json")

shardwise.save_checkpoint("saved", model=model)
found["export"] = cli.main(["export", "saved", "model.pt"])
with contextlib.redirect_stderr(io.StringIO()) as errors:
    cli.main(["export", "saved", "model.safetensors"])
found["safetensors"] = errors.getvalue()
"""


def findings(script, folder):
    """In a new interpreter, since this one has imported who knows what."""
    names = f"OPTIONAL, STAND_ALONE = {OPTIONAL}, {STAND_ALONE}"
    code = "\n".join([_PRELUDE, names, script, "print(json.dumps(found))"])
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def with_everything(tmp_path_factory):
    return findings(_WITH_EVERYTHING, tmp_path_factory.mktemp("everything"))


@pytest.fixture(scope="module")
def with_nothing(tmp_path_factory):
    return findings(_WITH_NOTHING, tmp_path_factory.mktemp("nothing"))


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                f"{node.module or ''}.{alias.name}" for alias in node.names if not node.level
            )


def test_the_cores_source_names_only_numpy_torch_and_what_torch_brings():
    """Unlike a run, this also sees imports inside functions."""
    names = {name for file in (ROOT / "src").rglob("*.py") for name in imported_names(file)}
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"fsspec", "numpy", "shardwise", "torch"}
    assert any(need.startswith("fsspec") and ";" not in need for need in requires("torch"))
    assert not [name for name in names if name.startswith("shardwise.adapters")]


def test_the_core_imports_no_framework_and_no_adapter(with_everything):
    assert "torch" in with_everything["core"]
    assert not set(FRAMEWORKS) & set(with_everything["core"])
    assert with_everything["adapters"] == []


def test_no_adapter_imports_the_package_that_it_replaces(with_everything):
    assert not set(FRAMEWORKS) & set(with_everything["stand-alone"])


def test_the_core_and_those_adapters_work_with_no_optional_package(with_nothing):
    assert with_nothing["trains"] == dict.fromkeys({"core", *STAND_ALONE} - {"cli"}, True)
    assert with_nothing["export"] == 0


@pytest.mark.parametrize(
    ("package", "extra"),
    [
        ("omegaconf", "mmf"),
        ("lightning", "lightning"),
        ("transformers", "transformers"),
        ("accelerate", "transformers"),
        ("hjson", "deepspeed"),
        ("safetensors", "cli"),
    ],
)
def test_a_missing_package_names_the_extra_that_has_it(
    package, extra, with_everything, with_nothing
):
    message = {**with_everything, **with_nothing}[package]
    assert f"needs the {package} package" in message
    assert f"pip install {package}" in message
    pyproject = (ROOT / "pyproject.toml").read_text()
    assert re.search(rf'^{extra} = \[[^\]]*"{package}\b', pyproject, re.MULTILINE)


def test_the_configs_fairscale_backend_names_its_package(with_everything):
    assert "pip install fairscale" in with_everything["fairscale"]


def test_names_that_are_imported_on_first_use_are_listed():
    assert {"load_checkpoint", "save_checkpoint", "ShardedOptimizer"} <= set(dir(shardwise))


def test_every_package_is_installed():
    """setuptools installs only the packages that are listed, and an editable install hides that."""
    listed = set(
        re.findall(r'^ +"(shardwise[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M)
    )
    present = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in [("shardwise", "src/shardwise"), ("shardwise.adapters", "adapters")]
        for file in (ROOT / folder).rglob("__init__.py")
    }
    assert listed == present
