"""Imports run one way, and adapters use only what the core exports."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest

import shardwise
from shardwise import integration
from tests.support.launch import ROOT

LAYERS = [
    "",
    "integration",
    "_model",
    "_checkpoint",
    "_fusion",
    "_optim",
    "_grads",
    "_params",
    "_stage3",
    "_params.options",
    "_params.layout",
    "_unshard",
    "_comm",
    "_utils",
]
# What a subclass of the optimizer may override and call; docs/integration.md lists them.
HOOKS = {
    *("_run_phases", "_reduce_gradients", "_clip_grad_norm", "_update_parameters"),
    *("_export_state", "_import_state", "_not_started_message"),
}
# Names that other libraries give their own objects, and that the core happens to have too.
OF_OTHERS = {"_step_supports_amp_scaling", "_modules", "_metadata", "_shared_state"}


def modules(package, folder):
    found = {}
    for file in (ROOT / folder).rglob("*.py"):
        parts = [package, *file.relative_to(ROOT / folder).with_suffix("").parts]
        found[".".join(parts).removesuffix(".__init__")] = (
            ".".join(parts[:-1]),
            ast.parse(file.read_text()),
        )
    return found


CORE, ADAPTERS = modules("shardwise", "src/shardwise"), modules("shardwise.adapters", "adapters")


def imports(package, tree):
    """(module, name), also for imports inside functions and those for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                is_module = f"{module}.{alias.name}" in {**CORE, **ADAPTERS}
                yield (f"{module}.{alias.name}", None) if is_module else (module, alias.name)


def graph(known):
    return {name: {m for m, _ in imports(*source) if m in known} for name, source in known.items()}


def layer(module):
    path = module.partition(".")[2]
    return LAYERS.index(path if path in LAYERS else path.partition(".")[0])


def test_the_core_imports_only_downwards():
    edges = [(name, other) for name, others in graph(CORE).items() for other in others]
    assert len(edges) > 100
    assert [edge for edge in edges if layer(edge[1]) < layer(edge[0])] == []


@pytest.mark.parametrize("known", [CORE, ADAPTERS], ids=["core", "adapters"])
def test_no_import_cycle(known):
    assert set(graphlib.TopologicalSorter(graph(known)).static_order()) == known.keys()


def test_adapters_import_only_exported_names():
    users = [*shardwise.__all__, "__version__"]
    exported = {"shardwise": users, "shardwise.integration": integration.__all__}
    used = {pair for source in ADAPTERS.values() for pair in imports(*source) if pair[0] in CORE}
    assert [(m, name) for m, name in used if name not in (*exported.get(m, ()), None)] == []
    assert {module for module, _ in used} == exported.keys()
    # Nothing is exported, and so promised, that no adapter needs.
    assert {name for module, name in used if module != "shardwise"} == set(integration.__all__)


def own_attributes(tree):
    """The names that a module's classes define or assign on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def private_names(trees):
    return {n for tree in trees for n in own_attributes(tree) if re.match("_[a-z]", n)} - HOOKS


def test_adapters_touch_no_private_attribute_of_a_core_object():
    core = [tree for _, tree in CORE.values()]
    bases = ("ShardedOptimizer", "DropIn", "DataParallel")
    inherited = private_names(
        node for tree in core for node in tree.body if getattr(node, "name", None) in bases
    )
    assert {"_engine", "_start"} <= inherited
    # An adapter's own class may happen to use a name that another class of the core uses too.
    forbidden = private_names(core) - private_names(tree for _, tree in ADAPTERS.values())
    forbidden = (forbidden | inherited | {"_sharded_as"}) - OF_OTHERS
    found = [
        f"{name}: {ast.unparse(node)}"
        for name, (_, tree) in ADAPTERS.items()
        for node in ast.walk(tree)
        if (isinstance(node, ast.Attribute) and node.attr in forbidden)
        or (isinstance(node, ast.Constant) and node.value in forbidden)
    ]
    assert found == []


def test_every_class_says_what_it_is():
    classes = [
        (name, node)
        for name, (_, tree) in {**CORE, **ADAPTERS}.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    assert [f"{name}.{node.name}" for name, node in classes if not ast.get_docstring(node)] == []
