"""Whatever the user docs of a release showed keeps working. `released_api.txt` lists it.

At each release, `python -m tests.test_released_api` appends the exported names that the user docs
write as code. It removes no line.
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
from inspect import Parameter
from pathlib import Path
from unittest import mock

import pytest

from tests.support.launch import ROOT
from tests.test_layering import HOOKS

DATA = Path(__file__).with_name("released_api.txt")
REGISTRIES = {
    "lightning.pytorch": "StrategyRegistry",
    "lightning.fabric": "STRATEGY_REGISTRY",
    "pytorch_lightning": "StrategyRegistry",
    "lightning_fabric": "STRATEGY_REGISTRY",
}
READ, READ_WRITE = " [read]", " [read, write]"
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Source(str):
    """A default as it is written in the data."""

    __repr__ = str.__str__


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "shardwise"


def spelling(default):
    """With no module or address in it. A default that has no spelling is `...`."""
    if default is Parameter.empty:
        return default
    text = getattr(default, "__name__", None) or repr(default)
    return Source("..." if text.startswith("<") else text)


def written(parameters):
    bare = [Parameter(each.name, each.kind, default=spelling(each.default)) for each in parameters]
    return str(inspect.Signature(bare))


def call_form(function, skip=0):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in callables have none
        return ""
    return written(parameters[skip:])


def constructor_form(kind):
    """An `__init__` that only passes `**kwargs` on takes what the next one takes."""
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            form = call_form(base.__init__, skip=1)
            if not re.fullmatch(r"\(\*\*\w+\)", form):
                return form
    return call_form(kind)


def member_form(kind, name):
    member = inspect.getattr_static(kind, name, None)
    if isinstance(member, property):
        return READ_WRITE if member.fset else READ
    if inspect.isfunction(member):
        return call_form(member, skip=1)
    if callable(getattr(kind, name, None)):
        return call_form(getattr(kind, name))
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen
    return READ if is_frozen or issubclass(kind, tuple) else READ_WRITE


def describe(path, value, wanted):
    """(name, form) for an exported value and its members. `wanted` picks whose code counts."""
    yield path, ""
    if inspect.ismodule(value) or not wanted(value):
        return
    if inspect.isroutine(value):
        yield path, call_form(value)
        return
    kind = value if inspect.isclass(value) else type(value)
    bases = [base for base in kind.__mro__ if wanted(base)]
    names = {name for base in bases for name in vars(base)}
    if value is kind and names & {"__init__", "__new__"}:
        yield path, constructor_form(kind)
    if dataclasses.is_dataclass(kind):
        names.update(field.name for field in dataclasses.fields(kind))
    # An override, such as a hook that Lightning calls, is part of its base's interface.
    names -= {name for base in kind.__mro__ if base not in bases for name in vars(base)}
    for name in names:
        if name in HOOKS or not name.startswith("_"):
            yield f"{path}.{name}", member_form(kind, name)


def public_modules(name):
    module = importlib.import_module(name)
    yield module
    for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not inner.name.startswith("_"):
            yield from public_modules(f"{name}.{inner.name}")


def python_names(wanted):
    core = map(importlib.import_module, ["shardwise", "shardwise.integration"])
    for module in [*core, *public_modules("shardwise.adapters")]:
        yield module.__name__, ""
        defined = [n for n, value in vars(module).items() if n[0] != "_" and wanted(value)]
        for name in getattr(module, "__all__", defined):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name), wanted)


def strategy_names():
    importlib.import_module("shardwise.adapters.lightning")
    for package, attribute in REGISTRIES.items():
        registry = getattr(importlib.import_module(f"{package}.strategies"), attribute)
        for name, entry in registry.items():
            if is_ours(entry["strategy"]):
                yield f"strategy:{package}:{name}", ""


def command_parser():
    from shardwise.adapters.cli import main

    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parse as spy, pytest.raises(SystemExit):
        main([])
    return spy.call_args.args[0]


def commands(path, parser):
    """A command is written as a call: its arguments by position, and its flags by keyword."""
    arguments, flags = [], []
    for action in parser._actions:
        default = Parameter.empty if action.required else action.default
        if default == argparse.SUPPRESS:
            default = None
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from commands(f"{path}.{name}", inner)
        elif not action.option_strings:
            arguments.append(Parameter(action.dest, Parameter.POSITIONAL_ONLY, default=default))
        for flag in action.option_strings:
            name = flag.lstrip("-").replace("-", "_")
            flags.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
            yield from ((f"{path}:{flag}={choice}", "") for choice in action.choices or ())
    yield path, written([*arguments, *flags])


def surface(wanted):
    return {
        **dict(python_names(wanted)),
        **dict(strategy_names()),
        **dict(commands("command:shardwise", command_parser())),
    }


def parameters_of(form):
    tree = ast.parse(f"def f{form}: ...").body[0].args
    kinds = [
        (Parameter.POSITIONAL_ONLY, tree.posonlyargs),
        (Parameter.POSITIONAL_OR_KEYWORD, tree.args),
        (Parameter.VAR_POSITIONAL, [tree.vararg]),
        (Parameter.KEYWORD_ONLY, tree.kwonlyargs),
        (Parameter.VAR_KEYWORD, [tree.kwarg]),
    ]
    # The positional defaults belong to the last positional parameters.
    pairs = [
        *zip(reversed(tree.posonlyargs + tree.args), reversed(tree.defaults), strict=False),
        *zip(tree.kwonlyargs, tree.kw_defaults, strict=True),
    ]
    defaults = {node.arg: ast.unparse(default) for node, default in pairs if default}
    return [
        Parameter(node.arg, kind, default=defaults.get(node.arg, Parameter.empty))
        for kind, nodes in kinds
        for node in filter(None, nodes)
    ]


def successor(old, position, parameters):
    """The parameter that now takes every argument that `old` took, or None."""
    for index, new in enumerate(parameters):
        same_place, same_name = index == position, new.name == old.name
        if {
            Parameter.POSITIONAL_ONLY: same_place and new.kind in POSITIONAL,
            Parameter.POSITIONAL_OR_KEYWORD: same_place and same_name and new.kind == old.kind,
            Parameter.VAR_POSITIONAL: same_place and new.kind == old.kind,
            Parameter.KEYWORD_ONLY: same_name and new.kind in NAMED,
            Parameter.VAR_KEYWORD: new.kind == old.kind,
        }[old.kind]:
            return new
    return None


def call_breaks(released, current):
    parameters = parameters_of(current)
    added = {each.name: each for each in parameters}
    for position, old in enumerate(parameters_of(released)):
        new = successor(old, position, parameters)
        if new is None:
            yield f"{old.name} was removed, renamed or moved"
            continue
        added.pop(new.name, None)
        if old.default is not Parameter.empty and new.default != old.default:
            yield f"{old.name} no longer defaults to {old.default}"
    for new in added.values():
        if new.default is Parameter.empty and new.kind not in VARIADIC:
            yield f"{new.name} is new and required"


def breaks(lines, current):
    """A sentence for each way in which `current` fails a caller of the released `lines`."""
    for line in lines:
        name, form = re.fullmatch(r"([^ (]+)(.*)", line).groups()
        now = current.get(name)
        if now is None:
            yield f"{name} is missing"
        elif form.startswith("(") and now.startswith("("):
            yield from (f"{name}: {cause}" for cause in call_breaks(form, now))
        elif form not in ("", now) and (form, now) != (READ, READ_WRITE):
            yield f"{line} became {name}{now}"


def read_lines(file):
    return [line for line in file.read_text().splitlines() if line and not line.startswith("#")]


def documented_code(root):
    """The examples, and all that the pages for users put between backticks."""
    pages = [root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md")]
    texts = [page.read_text() for page in pages if page.name != "architecture.md"]
    code = [span for text in texts for _, span in re.findall(r"(`+)(.+?)\1", text, re.DOTALL)]
    return "\n".join([*code, *(file.read_text() for file in root.glob("examples/**/*.py"))])


def shown(current, code):
    """The names whose last word is in `code`. A class has its signature only if it is called."""
    words, called = set(re.findall(r"\w+", code)), set(re.findall(r"(\w+)\(", code))
    kept = {}
    for name, form in current.items():
        word = re.findall(r"\w+", name)[-1]
        if word in words:
            is_unbuilt_class = word[0].isupper() and form.startswith("(") and word not in called
            kept[name] = "" if is_unbuilt_class else form
    return kept


def append(file, current):
    """A signature that has grown gets a second line, so both releases' callers are covered."""
    lines = read_lines(file)
    names = [re.match(r"[^ (]+", line)[0] for line in lines]
    new = sorted({name + form for name, form in current.items()} - {*lines, *names})
    with file.open("a") as stream:
        stream.writelines(f"{line}\n" for line in new)
    return new


def anyones(value):
    """Only our own code is recorded, but a later version may inherit it from anywhere."""
    return True


def test_everything_released_still_works():
    released = read_lines(DATA)
    assert released
    assert list(breaks(released, surface(anyones))) == []


def breaks_between(old, new):
    """Both are the source of something named `x`."""

    def described(source, wanted):
        names = {"__name__": "shardwise", "dataclass": dataclasses.dataclass}
        exec(source, names)
        return dict(describe("x", names["x"], wanted)) if "x" in names else {}

    lines = [name + form for name, form in described(old, is_ours).items()]
    return "; ".join(breaks(lines, described(new, anyones)))


def function(parameters):
    return f"def x({parameters}): ..."


def kind(*lines, head="class x:"):
    return "\n    ".join([head, *lines, "pass"])


record = functools.partial(kind, head="@dataclass\nclass x:")
METHOD, GETTER = "def a(self, b=1): ...", "a = property(id)"
PASSED_ON = """
class y:
    def __init__(self, *, {}): ...
class x(y):
    def __init__(self, **kwargs): ...
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (function(""), "", "x is missing"),
        (function(""), "x = 1", "x() became x"),
        (function("a, b"), function("a"), "b was removed"),
        (function("a"), function("b"), "a was removed, renamed"),
        (function("*, a=1"), function("*, b=1"), "a was removed, renamed"),
        (function("*, a=1"), function("**options"), "a was removed"),
        (function("a, b"), function("b, a"), "a was removed, renamed or moved"),
        (function("a=1"), function("new=0, a=1"), "a was removed, renamed or moved"),
        (function("a"), function("*, a"), "a was removed, renamed or moved"),
        (function("a"), function("a, /"), "a was removed, renamed or moved"),
        (function("*args"), function("new=0, *args"), "args was removed, renamed or moved"),
        (function("**options"), function(""), "options was removed"),
        (function("a"), function("a, b"), "b is new and required"),
        (function("a"), function("a, *, b"), "b is new and required"),
        (function("a=1"), function("a"), "a no longer defaults to 1"),
        (function("a=1"), function("a=2"), "a no longer defaults to 1"),
        (function("*, a=1"), function("*, a=True"), "a no longer defaults to 1"),
        (function("a=int"), function("a=float"), "a no longer defaults to int"),
        (kind(METHOD), kind(), "x.a is missing"),
        (kind(METHOD), kind("def a(self, b=2): ..."), "x.a: b no longer defaults"),
        (kind(METHOD), kind(GETTER), "became x.a [read]"),
        (kind(GETTER), kind(METHOD), "x.a [read] became"),
        (kind("a = property(id, id)"), kind(GETTER), "became x.a [read]"),
        (kind("def __init__(self, a): ..."), kind("def __init__(self, b): ..."), "a was removed"),
        (PASSED_ON.format("a=1"), PASSED_ON.format("a=2"), "a no longer defaults to 1"),
        (kind("def _clip_grad_norm(self): ..."), kind(), "x._clip_grad_norm is missing"),
        (kind(METHOD) + "\nx = x()", kind() + "\nx = x()", "x.a is missing"),
        (record("a: int", "b: int"), record("a: int"), "x.b is missing"),
        (record("a: int", "b: int"), record("b: int", "a: int"), "a was removed, renamed or moved"),
    ],
)
def test_each_kind_of_break_is_found(old, new, message):
    assert message in breaks_between(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (function("a, *, b=1"), function("a, c=2, *args, d=3, b=1, **options")),
        (function("a"), function("a=1")),
        (function("*, a"), function("a")),
        (function("a, /, *args, **kwargs"), function("b, *rest, **options")),
        (function("a: int = 1"), function("a: 'float' = 1")),
        (function("a=object()"), function("a=object()")),
        (kind(METHOD, "def _private(self): ..."), kind(METHOD, "def new(self): ...")),
        (kind(METHOD), kind(METHOD, "__module__ = 'torch'", head="class y:") + "\nclass x(y): ..."),
        (kind(GETTER), kind("a = property(id, id)")),
        (record("a: int"), record("a: float", "b: int = 0")),
    ],
)
def test_additions_and_inner_changes_pass(old, new):
    assert breaks_between(old, new) == ""


@pytest.mark.parametrize(
    ("command", "flag", "options", "message"),
    [
        ("estimate", "--device", {"choices": ["cpu"]}, "c.plan is missing"),
        ("plan", "--devices", {"choices": ["cpu"]}, "device was removed"),
        ("plan", "--device", {"choices": ["gpu"]}, "--device=cpu is missing"),
        ("plan", "--device", {"choices": ["cpu"], "required": True}, "device no longer defaults"),
    ],
)
def test_a_break_of_the_command_is_found(command, flag, options, message):
    def described(command, flag, **options):
        parser = argparse.ArgumentParser()
        parser.add_subparsers().add_parser(command).add_argument(flag, **options)
        return dict(commands("c", parser))

    lines = [name + form for name, form in described("plan", "--device", choices=["cpu"]).items()]
    assert message in "; ".join(breaks(lines, described(command, flag, **options)))


def test_appending_removes_no_line(tmp_path):
    file = tmp_path / "api.txt"
    file.write_text("# note\ngone\ngrown(a)\nsame\n")
    append(file, {"same": "", "grown": "(a, b=1)", "new": ""})
    append(file, {"grown": ""})
    assert file.read_text() == "# note\ngone\ngrown(a)\nsame\ngrown(a, b=1)\nnew\n"


def test_only_what_the_user_docs_write_as_code_is_appended(tmp_path):
    files = {
        "README.md": "A `Report` in prose.\n```python\nBuilt(1).fenced()\n```",
        "CHANGELOG.md": "",
        "docs/page.md": "Call `x.inline`.",
        "docs/architecture.md": "`inner`",
        "examples/script.py": "x.used()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    kept = dict.fromkeys(["x.Built", "x.Built.fenced", "x.inline", "x.used"], "(a)")
    others = dict.fromkeys(["x.Report", "x.prose", "x.inner", "x.Built.other"], "(a)")
    assert shown(kept | others, documented_code(tmp_path)) == kept | {"x.Report": ""}


def test_an_override_of_another_packages_method_is_not_recorded():
    base = type("Base", (), {"hook": id, "__module__": "lightning"})
    ours = type("Ours", (base,), {"hook": id, "own": id, "__module__": "shardwise"})
    assert dict(describe("x", ours, is_ours)).keys() == {"x", "x.own"}


if __name__ == "__main__":
    added = append(DATA, shown(surface(is_ours), documented_code(ROOT)))
    print(*added, f"Added {len(added)} lines to {DATA}.", sep="\n")
