import codecs
import importlib
import json
import sys

import pytest
import torch
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

from shardwise.adapters.mmf import build_optimizer, load_config

CLEAN = """\
optimizer:
  type: AdamW
  params:
    lr: 0.001
    eps: 1.0e-08
    betas: [0.9, 0.95]
  enable_state_sharding: true
  allow_unused_parameters: false
training:
  max_updates: 1000
  lr_steps: [10, 20]
model_config:
  net:
    losses:
    - type: hinge
"""


@pytest.fixture
def write(tmp_path):
    def write(content=CLEAN, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def typed(config):
    """In a repr, 1000 differs from 1000.0 and True from 1."""
    return repr(OmegaConf.to_container(config))


def test_a_file_is_merged_over_the_defaults(write):
    config = load_config(write("optimizer:\n  type: SGD\ntraining:\n"))
    assert config.optimizer.type == "SGD"
    assert config.optimizer.enable_state_sharding is False
    assert config.training.warmup_iterations == 1000


def test_loading_leaves_the_defaults_alone(write):
    load_config(write(""), ["training.lr_steps=[5]", "optimizer.enable_state_sharding=true"])
    config = load_config(write(""))
    assert (config.training.lr_steps, config.optimizer.enable_state_sharding) == ([], False)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # note\n"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("1.0e-08", "1e-8"),
        CLEAN.replace("1.0e-08", '"1E-8"'),
        CLEAN.replace("0.001", ".001"),
        CLEAN.replace("[0.9, 0.95]", "(0.9, 0.95)"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "'1000'"),
        *(CLEAN.replace("true", word) for word in ["True", "TRUE", "yes", '"true"', "on", "1"]),
        *(CLEAN.replace("false", word) for word in ["False", '"false"', "no", "'No'", "0"]),
    ],
    ids=lambda content: "",
)
def test_files_as_people_type_them_read_like_the_clean_one(write, content):
    assert typed(load_config(write(content))) == typed(load_config(write(name="clean.yaml")))


def test_later_includes_win_and_the_file_wins_over_all(write):
    write("a: base\nb: base\nc: base\nlist: [1, 2]\nmap: {x: 1}\n", "sub/base.yaml")
    write("includes: [base.yaml]\nb: first\n", "sub/first.yaml")
    write("b: second\nc: second\nmap: {y: 2}\n", "second.yaml")
    config = load_config(write("includes: [sub/first.yaml, ./second.yaml]\nc: top\nlist: [3]\n"))
    assert (config.a, config.b, config.c) == ("base", "second", "top")
    assert (config.list, config.map) == ([3], {"x": 1, "y": 2})


def test_the_include_root_comes_before_the_including_folder(write, tmp_path):
    write("found: root\n", "root/base.yaml")
    write("found: beside\n", "root/project/base.yaml")
    path = write("includes: [base.yaml]\n", "root/project/run.yaml")
    assert load_config(path).found == "beside"
    assert load_config("project/run.yaml", include_root=tmp_path / "root").found == "root"


@pytest.fixture
def clone(write, tmp_path):
    """A folder laid out like a clone of MMF."""
    write("raise ImportError", "clone/mmf/__init__.py")
    write("", "clone/mmf/configs/defaults.yaml")
    write("data: mmf\n", "clone/mmf/configs/data.yaml")
    write("includes: [configs/data.yaml]\n", "clone/projects/a/base.yaml")
    write("includes: [../projects/a/base.yaml]\n", "clone/projects/b/run.yaml")
    return tmp_path / "clone"


def test_includes_start_from_the_clone_that_holds_the_config(clone, monkeypatch):
    assert load_config(clone / "projects/b/run.yaml").data == "mmf"
    monkeypatch.chdir(clone / "projects/b")
    assert load_config("run.yaml").data == "mmf"


def test_an_installed_mmf_is_found_without_an_import(write, clone, monkeypatch):
    monkeypatch.syspath_prepend(clone)
    assert load_config(write("includes: [configs/data.yaml]\n")).data == "mmf"
    assert load_config("projects/b/run.yaml").data == "mmf"


def test_an_include_that_mmf_would_take_from_elsewhere_is_pointed_out(write, clone):
    write("data: mine\n", "clone/projects/a/configs/data.yaml")
    path = clone / "projects/a/base.yaml"
    with pytest.warns(UserWarning, match=r"MMF would read .*mmf/configs/data\.yaml.*include_root"):
        assert load_config(path).data == "mine"
    assert load_config(path, include_root=clone / "mmf").data == "mmf"


def test_a_file_included_twice_is_no_cycle(write):
    write("x: 1\n", "base.yaml")
    write("includes: [base.yaml]\n", "left.yaml")
    assert load_config(write("includes: [left.yaml, base.yaml]\n")).x == 1


def test_an_include_cycle_is_spelt_out(write):
    write("includes: [a.yaml]\n", "b.yaml")
    with pytest.raises(ValueError, match=r"cycle: .*a\.yaml -> .*b\.yaml -> .*a\.yaml"):
        load_config(write("includes: [b.yaml]\n", "a.yaml"))


def test_a_missing_include_names_its_file_and_the_fix(write):
    with pytest.raises(FileNotFoundError, match=r"config\.yaml.*'gone\.yaml'.*include_root"):
        load_config(write("includes: [gone.yaml]\n"))


def test_references_are_resolved_after_overrides(write, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TEST_HOME", "/data")
    path = write(
        CLEAN + "steps: ${training.max_updates}\nfolder: ${env:SHARDWISE_TEST_HOME,x}/run\n"
        "unset: ${env:SHARDWISE_TEST_UNSET,}\ntext: \\${kept}\n"
    )
    config = load_config(path, ["training.max_updates=7"])
    assert (config.steps, config.folder, config.unset) == (7, "/data/run", "")
    assert config.text == "${kept}"


UNDEFINED = {
    "folder": "${env.data_dir}/models",
    "ranks": "${device_count:}",
    "home": "${oc.env:SHARDWISE_TEST_UNSET}",
    "beyond": "${training.lr_steps.first}",
    "copy": "${model_config.net}",
}


def test_an_undefined_reference_in_a_key_of_the_users_fails_only_when_read(write):
    own = {"net": UNDEFINED | {"copy": None}, "other": UNDEFINED, "steps": "${training.seed}"}
    written = {"model_config": own, "training": {"folder": "${env.data_dir}", "seed": "7"}}
    written["optimizer"] = {"type": "SGD", "params": {"lr": "${model_config.steps}"}}
    path = write(json.dumps(written))
    config = load_config(path)
    assert OmegaConf.to_container(config.model_config) == own | {"steps": "7"}
    with pytest.raises(InterpolationKeyError, match=r"env\.data_dir"):
        config.training.folder  # noqa: B018
    for each in (config, written):
        assert build_optimizer(torch.nn.Linear(1, 1), each).defaults["lr"] == 7
    assert load_config(path, ["env.data_dir=/data"]).model_config.net.folder == "/data/models"


def test_a_copied_section_is_resolved_where_it_was_written(write):
    config = load_config(write("a: {n: 1, m: '${.n}', text: '\\${n}', later: '???'}\nb: ${a}\n"))
    config.a.n = 2
    assert OmegaConf.to_container(config.b, resolve=True) == {
        "n": 1,
        "m": 1,
        "text": "${n}",
        "later": "???",
    }


def test_a_dict_reads_the_environment_as_a_file_does(monkeypatch):
    monkeypatch.setenv("SHARDWISE_TEST_RATE", "0.5")
    config = {"optimizer": {"type": "SGD", "params": {"lr": "${env:SHARDWISE_TEST_RATE,1}"}}}
    assert build_optimizer(torch.nn.Linear(1, 1), config).defaults["lr"] == 0.5


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.params.lr=5e-5", "optimizer.enable_state_sharding=false"],
        ["optimizer.params.lr", "5e-5", "optimizer.enable_state_sharding", "False"],
        ["optimizer.params.lr 5e-5", "optimizer.enable_state_sharding = no"],
        ["optimizer={params: {lr: 5e-5}, enable_state_sharding: 'false'}"],
        ["learning_rate=5e-5", "optimizer.enable_state_sharding", False],
    ],
)
def test_overrides_in_every_syntax(write, overrides):
    optimizer = load_config(write(), overrides).optimizer
    assert (optimizer.params.lr, optimizer.params.eps) == (5e-5, 1e-8)
    assert optimizer.enable_state_sharding is False


def test_overrides_reach_lists_and_the_optional_keys(write):
    config = load_config(
        write(),
        [
            "model_config.net.losses[0].type=a=b",
            "training.lr_steps=[1, 2, 3]",
            "optimizer.sharding.stage=2",
            "optimizer.params.weight_decay=0",
            "dataset=vqa2",
        ],
    )
    assert config.model_config.net.losses == [{"type": "a=b"}]
    assert (config.training.lr_steps, config.datasets) == ([1, 2, 3], "vqa2")
    assert (config.optimizer.sharding.stage, config.optimizer.params.weight_decay) == (2, 0)


@pytest.mark.parametrize(
    "typed",
    [
        "{stage: 3, offload_optimizer: true, offload_parameters: false, shard_group_size: 8}",
        "{stage: '3', offload_optimizer: CPU, offload_parameters: none, shard_group_size: '8'}",
        "{stage: 3.0, offload_optimizer: 'yes', offload_parameters: 0, shard_group_size: 8.0}",
    ],
)
def test_the_options_for_large_models_as_people_type_them(write, typed):
    sharding = load_config(write(f"optimizer:\n  sharding: {typed}\n")).optimizer.sharding
    assert list(map(repr, sharding.values())) == ["3", "True", "False", "8"]


@pytest.mark.parametrize("key", ["overlap_gather", "offload_gradients", "reshard_after_forward"])
@pytest.mark.parametrize(("typed", "meant"), [("'False'", False), ("0", False), ("'yes'", True)])
def test_a_switch_as_people_type_it(write, key, typed, meant):
    config = load_config(write(f"optimizer:\n  sharding: {{{key}: {typed}}}\n"))
    assert config.optimizer.sharding[key] is meant


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.enable_state_shardng=true", "Did you mean 'enable_state_sharding'"),
        ("optimiser.enable_state_sharding=true", "Did you mean 'optimizer'"),
        ("enable_state_sharding=true", "no key 'enable_state_sharding'"),
        ("optimizer.sharding.stag=2", "Did you mean 'stage'"),
        ("optimizer.sharding.stage=4", "one of auto, 1, 2, 3"),
        ("optimizer.sharding.module=net", "Unknown option optimizer.sharding.module"),
        ("optimizer.sharding.offload_param=true", "Did you mean 'offload_parameters'"),
        ("optimizer.sharding.offload_parameters=true", "needs optimizer.sharding.stage to be 3"),
        ("optimizer.sharding.offload_optimizer=NVMe", "cannot offload to NVMe"),
        ("optimizer.sharding.offload_optimizer={device: nvme}", "cannot offload to NVMe"),
        ("optimizer.sharding.offload_optimizer={device: cpu}", "true or false"),
        ("optimizer.sharding.reshard_after_forward=8", "true or false, not 8"),
        ("optimizer.sharding.shard_group_size=-1", "a number of ranks"),
        ("optimizer.sharding.shard_group_size=true", "a number of ranks"),
        ("optimizer.sharding.shard_group_size=2.5", "a number of ranks"),
        ("optimizer.enable_state_sharding=ture", "true or false, not 'ture'"),
        ("optimizer.enable_state_sharding", "has no value"),
        ("optimizer.params=3", "whole section"),
        ("training.lr_steps[2]=3", "list of 2 items"),
        ("training.lr_steps=[1, 2", "not valid YAML"),
        ("training..seed=1", "must name a key"),
    ],
)
def test_a_bad_override_is_named(write, override, message):
    with pytest.raises(ValueError, match=message):
        load_config(write(), [override])


@pytest.mark.parametrize(
    "content",
    [
        "optimizer:\n  enable_state_shardng: true\n",
        "optimizer:\n  enable-state-sharding: true\n",
        "optimizer:\n  Enable_State_Sharding: true\n",
        "optimizer:\n  params:\n    enable_state_sharding: true\n",
        "optimizer:\n  sharding:\n    enable_state_sharding: true\n",
        "optimiser:\n  enable_state_sharding: true\n",
        "training:\n  enableStateSharding: 'yes'\n",
        "enable_state_sharding: true\n",
        "optimizer.enable_state_sharding: true\n",
        "optimizer:\n  enable_state_sharding:true\n",
        "optimizer:\n  enable_state_sharding:\n",
    ],
)
def test_a_misspelt_or_misplaced_flag_is_never_ignored(write, content):
    with pytest.raises(ValueError, match="enable_state_sharding"):
        load_config(write(content))


def test_the_flag_may_refer_to_a_key_of_the_same_name(write):
    path = write(
        "enable_state_sharding: true\n"
        "optimizer:\n  enable_state_sharding: ${enable_state_sharding}\n"
    )
    assert load_config(path).optimizer.enable_state_sharding is True


def test_a_near_miss_in_training_is_pointed_out(write):
    with pytest.warns(UserWarning, match="Did you mean 'clip_gradients'"):
        load_config(write("training:\n  clip_gradient: true\n"))


def doubling(first, twice):
    return first + "".join(twice.format(new=n + 1, old=n) for n in range(25))


BAD_FILES = {
    "size limit of 1,048,576 bytes": "#" * 2**20 + "\n",
    "nesting limit of 32": "a: " + "[" * 33 + "]" * 33,
    "past the nesting limit": doubling("k0: &a0 [1]\n", "k{new}: &a{new} [[*a{old}]]\n"),
    "is past the nesting limit": "- " * 400_000,
    "10,000 keys and values": "a: [" + "1," * 400_000 + "]",
    "aliases expanded, is past the size limit of 10,000": doubling(
        "k0: &a0 [1]\n", "k{new}: &a{new} [*a{old}, *a{old}]\n"
    ),
    "50,000 values": doubling("k0: x\n", "k{new}: ${{k{old}}}${{k{old}}}\n"),
    "with every .* expanded": doubling(
        "k0: x\n", "n{old}: k{old}\nk{new}: ${{${{n{old}}}}}${{${{.n{old}}}}}\n"
    ),
    "Use fewer references": doubling(
        "r: ${m}\nm:\n  k0: x\n", "  k{new}: ${{r.k{old}}}${{r.k{old}}}\n"
    ),
    "the value .* nesting limit": "a: " + "${" * 300 + "b" + "}" * 300,
    "k32, with every .* nesting limit": "k0: 1\n"
    + "".join(f"k{n + 1}: ${{k{n}}}\n" for n in range(99)),
    "k0, with every .* nesting limit": "".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(99)),
    "k1[.0]+, with every .* nesting limit": doubling(
        "k0: 1\n", "k{new}: " + "[" * 31 + "'${{k{old}}}'" + "]" * 31 + "\n"
    ),
    "50,000 characters": "a: &a " + "${b}" * 1000 + "\nc: [" + "*a," * 20 + "]",
    "k25 takes the config past": "k25: ${k24}${k24}\n"
    + doubling("k0: x\n", "k{new}: ${{k{old}}}${{k{old}}}\n").partition("k25")[0],
    "takes the config past the size limit": doubling(
        "k0: x\n", "k{new}: ${{oc.select:k{old}}}${{oc.select:k{old}}}\n"
    ),
    "wide takes the config past": f"long: {'x' * 100_000}\nwide: " + "${long}" * 100,
    "text takes the config past": f"map: {{a: {'x' * 100_000}}}\ntext: " + "${map}" * 100,
    "k\\d+.[01] takes the config past": doubling(
        f"k0: [{'x' * 10_000}]\n", "k{new}: ['${{k{old}}}', '${{k{old}}}']\n"
    ),
    "over 100 times as large": "a: &a [1, 1, 1, 1, 1, 1]\nb: &b [*a, *a, *a, *a, *a, *a, *a]\n"
    + "c: ["
    + "*b," * 50
    + "]",
    "a.b cannot be resolved.*ecursive": "a:\n  b: ${a}\n",
    "a.x cannot be resolved.*ecursive": "a:\n  x: ${b}\nb:\n  y: ${a}\n",
    "c cannot be resolved.*ecursive": "c: ${d.e}\nd:\n  e: ${.e}\n",
    "training.lr_ratio cannot be resolved": "training:\n  lr_ratio: ${env.data_dir}\n",
    "training cannot be resolved": "training: ${nowhere}\n",
    "optimizer.params.lr cannot be resolved.*Missing": "optimizer:\n  params:\n    lr: ???\n",
    "recursive aliases": "a: &a [*a]\n",
    "a cannot be resolved.*ecursive": "a: ${b}\nb: ${a}\n",
    "optimizer.type cannot be resolved.*'nowhere'": "a: ${nowhere}\noptimizer:\n  type: ${a}\n",
    "line 2 .*not tabs": "optimizer:\n\ttype: SGD\n",
    "line 2 .*U\\+00A0": "optimizer:\n\u00a0\u00a0type: SGD\n",
    "line 3 .*U\\+00A0": "a:\n  b:\n  - type:\u00a0hinge\n",
    "line 1 .*Markdown fence": "```yaml\na: 1\n```\n",
    "(?s)not UTF-8 .*#x00e9.*position 11": "a: 1\nb: caf\xe9\n".encode("latin-1"),
    "not UTF-8 or UTF-16": CLEAN.encode("utf-32"),
    "line 3 .*duplicate key optimizer": "optimizer:\n  type: SGD\noptimizer:\n  type: Adam\n",
    "must hold `key: value` lines": "- a\n- b\n",
    "Did you mean 'includes'": "include: [base.yaml]\n",
    "includes must be a list": "includes: {a: b}\n",
    "optimizer must be a mapping": "optimizer: AdamW\n",
    "not valid YAML.*python/name": "a: !!python/name:math.pi\n",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(write, message):
    with pytest.raises(ValueError, match=message):
        load_config(write(BAD_FILES[message]))


@pytest.mark.parametrize("text", ["x", "''"])
def test_a_file_cannot_make_the_merge_resolve_a_bomb(write, text):
    write(doubling(f"k0: {text}\n", "k{new}: ${{k{old}}}${{k{old}}}\n"), "bomb.yaml")
    with pytest.raises(ValueError, match="50,000 values"):
        load_config(write("includes: [bomb.yaml]\nk25: small\n"))


def test_a_chain_within_the_limit_is_followed(write):
    chain = "".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(31))
    assert load_config(write(chain + "k31: end\n")).k0 == "end"


def test_a_section_may_extend_one_that_it_refers_to(write):
    write("a: {x: 1}\nb: ${a}\n", "base.yaml")
    assert load_config(write("includes: [base.yaml]\nb: {y: 2}\n")).b == {"x": 1, "y": 2}


def test_includes_that_multiply_are_refused(write):
    write("x: 1\n", "0.yaml")
    for n in range(1, 12):
        path = write(f"includes: [{n - 1}.yaml, {n - 1}.yaml]\n", f"{n}.yaml")
    with pytest.raises(ValueError, match="limit of 100 files"):
        load_config(path)


def test_the_includes_count_towards_the_size(write, monkeypatch):
    monkeypatch.setattr("shardwise.adapters.mmf._load.MAX_ALL_NODES", 100)  # OmegaConf is slow
    write("a: [" + "1," * 60 + "]", "part.yaml")
    with pytest.raises(ValueError, match="with its includes, is past the size limit of 100 keys"):
        load_config(write("includes: [part.yaml, part.yaml]"))


def test_a_reference_may_spell_the_name_of_another(write):
    text = "model: b\nsizes: {a: 1, b: 2, pick: a, c: '${.${.pick}}'}\nsize: ${sizes.${model}}\n"
    config = load_config(write(text))
    assert (config.size, config.sizes.c) == (2, 1)


ITSELF = []
ITSELF.append(ITSELF)
BAD_OVERRIDES = {
    "override of optimizer.* nesting limit": ["optimizer.params" + ".a" * 2000 + "=1"],
    "overrides, is past the nesting limit": ["model=" + "(" * 40 + "1" + ",)" * 40],
    "the value .* nesting limit": ["model=" + "${" * 300 + "b" + "}" * 300],
    "10,000 keys and values": ["model=a"] * 10_001,
    "1,048,576 bytes": ["model=" + "a" * 2**20],
    "contains itself": ["model", ITSELF],
}


@pytest.mark.parametrize("message", BAD_OVERRIDES)
def test_overrides_past_a_limit_are_refused(write, message):
    with pytest.raises(ValueError, match=message):
        load_config(write(), BAD_OVERRIDES[message])


def test_a_dict_is_held_to_the_limits_too():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="optimizer contains itself"):
        build_optimizer(model, {"optimizer": {"type": "SGD", "params": {"lr": ITSELF}}})
    bomb = {f"k{n + 1}": f"${{k{n}}}" * 2 for n in range(25)}
    with pytest.raises(ValueError, match="50,000 values"):
        build_optimizer(model, {"k0": "x", **bomb, "optimizer": {"type": "${k25}"}})


def test_without_omegaconf_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    monkeypatch.delitem(sys.modules, "shardwise.adapters.mmf")
    with pytest.raises(ImportError, match=r"pip install omegaconf"):
        importlib.import_module("shardwise.adapters.mmf")
