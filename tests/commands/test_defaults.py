"""What a job takes where the user said nothing, and what stored work keeps."""

import shlex
import shutil
from pathlib import Path

import pytest
import timm
import yaml
from configs import config_of, jobs_of
from support import QUICK, TINY_MODEL, class_folders, write_files

from lightning_modules.jobs.build import build
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.user_code import checksums
from ra_blocks import InputError, Result
from ra_blocks.records.reading import read_config

NATURAL = [*QUICK, "method=natural"]


def own_experiments(**texts):
    files = {
        f"experiment/{name}.yaml": f"# @package _global_\n{text}".encode() for name, text in texts.items()
    }
    return str(write_files(Path("own"), files))


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("experiment=digits_laptop norm=L2", "eps"),
        ("experiment=inherits", "eps"),
        ("experiment=l2 norm=Linf", "eps"),
        ("experiment=l2 eval.norm=Linf", "eval.eps"),
        ("eval.also.other.norm=L2", "eval.also.other.eps"),
        ("experiment=imagenet_sat norm=L2 eps=3", "eval.options.pgd.step_size"),
        ("experiment=imagenet_sat norm=L2 eps=3 eval.options=null", "eval.also.pgd100_eps2.eps"),
    ],
)
def test_a_budget_never_serves_another_norm(typed, key):
    own = own_experiments(l2="norm: L2\neps: 0.5", inherits="defaults: [digits_laptop]\nnorm: L2")
    with pytest.raises(InputError, match=f"set {key} too"):
        config_of(*typed.split(), config_dir=own)


@pytest.mark.parametrize(
    ("typed", "budgets"),
    [
        ("experiment=l2", (0.5, 0.5)),
        ("experiment=by_norm norm=L2", (0.5, 0.5)),
        ("norm=L2 eps=8/255", (8 / 255, "8/255")),
        ("eps=0.1 eval.norm=L2 eval.eps=0.1", (0.1, 0.1)),
    ],
)
def test_a_budget_that_was_given_with_its_norm_stands(typed, budgets):
    own = own_experiments(l2="norm: L2\neps: 0.5", by_norm="usual: {L2: 0.5}\neps: ${usual.${norm}}")
    config = config_of(*typed.split(), config_dir=own)
    assert (config.eps, config.eval.eps) == budgets


@pytest.mark.parametrize(
    ("recipe", "choice"),
    [
        ("cifar10_trades", "method=sat"),
        ("cifar100_diffusion_1m", "method=fast_at"),
        ("cifar10_sat", "optimizer=adamw optimizer.lr=0.1"),
        ("imagenet_fast_at", "schedule=linear"),
        ("cifar10_laptop", "schedule=step"),
        ("cifar10_finetune", "model=wrn10_1"),
    ],
)
def test_a_recipe_leaves_the_users_choice_its_own_defaults(recipe, choice):
    group, typed = choice.partition("=")[0], choice.split()
    mixed = config_of(f"experiment={recipe}", "trainer.max_epochs=9", *typed).values
    assert mixed[group] == load_config("train", typed)[group]


def test_a_recipe_keeps_what_it_meant_for_the_choice_that_is_taken():
    same = config_of("experiment=cifar10_sat", "model=wrn10_1", "method=sat", "optimizer=adamw").values
    assert (same["method"]["step_ratio"], same["schedule"]["milestones"]) == (
        0.25,
        [0.5, 0.75],
    )
    assert config_of("experiment=cifar10_laptop", "data=mnist").values["data"]["flip"] is False
    for_any = own_experiments(mine="method: {steps: 3}")
    assert config_of("experiment=mine", "method=trades", config_dir=for_any).method["steps"] == 3


@pytest.mark.parametrize(
    ("typed", "rates"),
    [
        ("optimizer.name=lamb", (None, None)),
        ("experiment=lamb", (None, 0.3)),
        ("optimizer.name=lamb optimizer.lr=0.5", (0.5, None)),
        ("optimizer.name=lookahead_sgd", (0.1, 5e-4)),
    ],
)
def test_an_optimiser_does_not_take_anothers_rate(typed, rates):
    own = own_experiments(lamb="optimizer: {name: lamb, weight_decay: 0.3}")
    optimizer = config_of(*typed.split(), config_dir=own).optimizer
    assert (optimizer["lr"], optimizer["weight_decay"]) == rates


@pytest.mark.parametrize(
    ("typed", "positions"),
    [
        ("trainer.max_epochs=200", (10, 50)),
        ("trainer.max_epochs=5", (0.5, 2)),
        ("trainer.max_epochs=100 trainer.max_steps=20", (1, 5)),
        ("trainer.max_epochs=5 method.eps_warmup_epochs=3", (3, 2)),
    ],
)
def test_a_recipes_positions_follow_a_shorter_run(typed, positions):
    text = "method: {eps_warmup_epochs: 10, awp_gamma: 0.01, awp_start_epoch: 50}\ntrainer: {max_epochs: 100}"
    method = build(
        config_of("experiment=mine", *QUICK, *typed.split(), config_dir=own_experiments(mine=text))
    ).method
    assert (method.eps_warmup_epochs, method.awp_start_epoch) == positions


def test_a_position_that_was_given_with_no_length_stands():
    own = own_experiments(mine="method: {eps_warmup_epochs: 5}")
    config = config_of("experiment=mine", *QUICK, "trainer.max_epochs=10", config_dir=own)
    assert build(config).method.eps_warmup_epochs == 5


@pytest.mark.parametrize(
    ("typed", "weights"),
    [
        ("resnet18", "random weights"),
        ("resnet18.a1_in1k", "pretrained weights"),
        ("timm/resnet18.a1_in1k", "pretrained weights"),
        ("resnet18 +model.args.pretrained_cfg=a1_in1k", "pretrained weights"),
        ("resnet18.a1_in1k model.pretrained=false", "random weights"),
        ("resnet18.a1_in1k init_from=mine.pt", "weights loaded from mine.pt"),
    ],
)
def test_a_tagged_name_means_its_weights(typed, weights):
    Path("mine.pt").touch()
    assert config_of(*f"model=timm model.name={typed}".split()).initial_weights == weights


def test_a_run_says_what_it_uses_and_resumes_without_its_first_weights(ra):
    timm.models.save_for_hf(
        timm.create_model("ra_wrn_tiny.digits", pretrained=True), "hub", safe_serialization=True
    )
    command = [
        "train",
        *NATURAL[2:],
        "model=timm",
        "model.name=local-dir:hub",
        "optimizer.name=adam",
        "output_dir=run",
    ]
    said = ra(*command).out
    assert (
        "Optimiser: adam, lr 0.001, decay_on" in said
        and "Schedule: Cosine" in said
        and "Augmentation: none" in said
    )
    assert Result.load("run/result.json").clean_accuracy > 0.8
    Path("hub").rename("gone")
    Path("run/result.json").unlink()
    assert "Going on from" in ra(*command).out


def test_a_run_resumes_without_the_run_that_it_started_from(ra):
    command = [
        "train",
        *TINY_MODEL,
        *NATURAL[4:],
        "data=folder",
        f"data.root={class_folders(Path('photos'))}",
    ]
    ra(*command, "output_dir=first")
    ra(*command, "init_from=first", "output_dir=run")
    shutil.rmtree("first")
    Path("run/result.json").unlink()
    assert "Going on from" in ra(*command, "init_from=first", "output_dir=run").out


def test_work_of_an_earlier_release_keeps_its_defaults(ra):
    root = class_folders(Path("photos"))
    own = own_experiments(mine="defaults: [override /method: sat]\nmethod: {steps: 1}")
    command = ["train", "-m", "--config-dir", own, "experiment=mine", *TINY_MODEL, *QUICK[4:], "data=folder"]
    command += [f"data.root={root}", "method=trades", "output_dir=sweep"]
    ra(*command, "seed=range(1)", "data.flip=true", "method.steps=1")
    ra(*command, "seed=range(1)", fails="seed=0")  # Today's defaults differ from what was typed.

    file = Path("sweep/seed=0/config.yaml")
    record = yaml.safe_load(file.read_text())
    del record["found"]["defaults"]
    file.write_text(yaml.safe_dump(record))
    assert "finished already" in ra(*command, "seed=0,1").out
    added = read_config(Path("sweep/seed=1/config.yaml"))
    assert (added["data"]["flip"], added["method"]["steps"]) == (True, 1)
    ra(*command, "seed=0,1", "data.flip=false", fails="failed: seed=0; seed=1")


def test_a_sprint_of_an_earlier_release_keeps_its_recipe(ra):
    command = ["train", "experiment=cifar10_sprint", "data=digits", *QUICK, "output_dir=run"]
    before = ["method.noise_ratio=1.0", "method.step_ratio=1.0", "method.eps_warmup_epochs=0.4"]
    ra(*command, *before, "optimizer.momentum=0.9", "optimizer.weight_decay=0.05")
    ra(*command, fails="noise_ratio")
    record = yaml.safe_load((file := Path("run/config.yaml")).read_text())
    del record["found"]["defaults"]
    file.write_text(yaml.safe_dump(record))
    assert "finished already" in ra(*command).out


def test_a_finished_run_is_not_shown_for_changed_code(ra):
    method = b"from lightning_modules import Natural\nimport changing_part\nclass Mine(Natural): pass"
    write_files(Path(), {"changing_method.py": method, "changing_part.py": b"SCALE = 1"})
    command = ["train", *NATURAL, "method._target_=changing_method.Mine", "output_dir=run"]
    ra(*command)
    Path("changing_part.py").write_text("SCALE = 1  # As it was.")
    assert "finished already" in ra(*command).out
    Path("changing_part.py").write_text("SCALE = 2")
    ra(*command, fails="your code changed: changing_part")
    Path("run/result.json").unlink()
    ra(*command)
    assert "changing_part" in Result.load("run/result.json").context["training"]["events"][0]


def test_imports_are_followed_through_packages_without_running_them(monkeypatch):
    files = {
        "net.py": b"import torch\ndef build():\n    from followed.inner import layers",
        "followed/inner/__init__.py": b"raise SystemExit",
        "followed/inner/layers.py": b"from ..shared import thing\nfrom . import layers",
        "followed/shared.py": b"",
        "followed/unused.py": b"",
    }
    monkeypatch.syspath_prepend(write_files(Path.cwd(), files))
    assert [*checksums([], Path("net.py"))] == [
        "followed.inner",
        "followed.inner.layers",
        "followed.shared",
        "model.file",
    ]


def test_more_epochs_for_a_finished_run_name_the_command_that_extends_it(ra):
    ra("train", *NATURAL, "output_dir=run")
    refusal = ra("train", *NATURAL, "output_dir=run", "trainer.max_epochs=2", fails="extend_from=run").err
    ra(*shlex.split(refusal.partition("longer: ra ")[2]))
    assert Result.load("run-longer/result.json").context["training"]["epochs"] == 2


def test_an_experiment_that_includes_itself_is_named(ra):
    own = own_experiments(first="defaults: [second]", second="defaults: [first]")
    message = "experiment/first.yaml includes itself, through experiment/second.yaml"
    ra("train", "--config-dir", own, "experiment=first", fails=message)


def test_a_yaml_error_names_its_file_and_line(ra):
    refusal = ra(
        "train", "--config-dir", own_experiments(mine="a: [1"), fails="mine.yaml is not valid YAML"
    ).err
    assert "at line 2" in refusal and "string>" not in refusal


@pytest.mark.parametrize(
    "command",
    [
        "train -m seed=range(1000) optimizer.lr=range(0.001,1,0.001)",
        "train -m seed=shuffle(range(1000000000000)) method=glob(*)",
        "train ablation=stems scale=laptop seed=range(1000000000000)",
        "eval -m checkpoint=run seed=range(1000000000000)",
    ],
)
def test_a_huge_sweep_is_refused(ra, command):
    ra(*command.split(), fails="over the limit of 20,000")


def test_a_sampler_may_draw_from_a_huge_range():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    assert jobs_of("hydra/sweeper=optuna", "seed=range(1000000000)") == {}
