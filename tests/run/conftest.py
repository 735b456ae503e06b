import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import launch

SOURCES = ("pyproject.toml", "README.md", "src", "adapters")


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The `bin` of an environment with the built wheel, and without DeepSpeed and fairscale.

    Its other packages are links to this environment's.
    """
    folder = tmp_path_factory.mktemp("environment")
    source = folder / "source"
    for name in SOURCES:
        if (launch.ROOT / name).is_dir():
            leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
            shutil.copytree(launch.ROOT / name, source / name, ignore=leftovers)
        else:
            source.mkdir(exist_ok=True)
            shutil.copy(launch.ROOT / name, source)
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("deepspeed", "fairscale", "shardwise")):
            (packages / entry.name).symlink_to(entry)
    shutil.copy(launch.SITE / "sitecustomize.py", packages)  # the jobs have no PYTHONPATH
    python = folder / "bin" / "python"
    for name in ("torchrun", "accelerate"):
        script = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
        make_command(python.with_name(name), script)
    options = {"cwd": folder, "env": {"PYTHONPATH": ""}}
    launch.run([python, "-m", "build", "--wheel", "--no-isolation", source], **options)
    (wheel,) = source.glob("dist/*.whl")
    launch.run([python, "-m", "pip", "install", "--no-deps", "--no-index", wheel], **options)
    shutil.rmtree(source)
    return python.parent


def make_command(path, source):
    path.write_text(f"#!{path.with_name('python')}\n{source}")
    path.chmod(0o755)
