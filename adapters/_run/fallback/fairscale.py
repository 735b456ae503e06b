"""fairscale where it is not installed: empty modules, in which the import hook puts its classes."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NoReturn

__version__ = "0.4.13"
__path__: list[str] = []
_WAY_OUT = (
    "fairscale is not installed, and shardwise stands in only for its OSS, ShardedDataParallel "
    "and ShardedGradScaler. For the rest: pip install fairscale"
)

# Lightning 1.x and transformers 4.x import these as soon as they see a fairscale, used or not.
_IMPORTED_ON_SIGHT = {
    "fairscale.nn": ("default_auto_wrap_policy", "enable_wrap"),
    "fairscale.nn.data_parallel": ("FullyShardedDataParallel",),
    "fairscale.nn.wrap": ("auto_wrap",),
}


class _Missing:
    """An import hook that explains why a submodule is missing."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.startswith("fairscale."):
            # With no `name=`, `from package import module` shows this message and not Python's.
            raise ModuleNotFoundError(f"No module named {name!r}: {_WAY_OUT}")


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"There is no {name!r} here: {_WAY_OUT}")


def _refusing(name: str) -> type:
    """A class, so that `isinstance` works, which raises when it is called."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ImportError(f"There is no {name!r} here: {_WAY_OUT}")

    return type(name, (), {"__new__": refuse})


def _add_modules() -> None:
    classes = sys.modules["_shardwise_imports"].CLASSES["fairscale"]
    with_classes = {name for modules in classes.values() for name in modules}
    for name in sorted({*with_classes, *_IMPORTED_ON_SIGHT}):
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module)["__getattr__"] = __getattr__
        vars(module).update({each: _refusing(each) for each in _IMPORTED_ON_SIGHT.get(name, ())})
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    sys.meta_path.append(_Missing)


if __name__ == "fairscale":  # not when a tool imports every module of shardwise
    _add_modules()
