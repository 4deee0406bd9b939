import json

import pytest
import support

from lightning_modules.jobs.config import load_config
from lightning_modules.jobs.config.recipes import recipe_warnings
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.sweep import plan_sweep

EXPERIMENTS = sorted(path.stem for path in (support.ROOT / "conf/experiment").glob("*.yaml"))


def small_files(name, root):
    """Overrides that point the experiment at small files in its data set's real layout."""
    overrides = [f"data.root={root}", "data.batch_size=4"]
    if name.startswith("digits"):
        return []
    if name.startswith("imagenet"):
        support.class_folders(root, ["train", "val"], ["n01", "n02"], count=4, size=(60, 70), suffix="JPEG")
        overrides += ["data.size=32", "data.workers=0", *(["data.resize=36"] if "sat" in name else [])]
        phases = "data.phases=[{until:0.4,short_side:20,size:16,batch_size:8}]"
        return overrides + ([phases] if "fast_at" in name else [])
    if name.startswith("tiny_imagenet"):
        support.write_tiny_imagenet(root)
    elif name.endswith(("laptop", "finetune", "sprint")):
        support.class_folders(root)
    else:
        classes = 100 if name.startswith("cifar100") else 10
        support.write_files(root, support.cifar_files(classes, "python"))
        support.write_cifar10_1(root)
        overrides += ["data.val_size=4"] if name.endswith("split") else []
        if "diffusion" in name:
            overrides += [
                f"data.generated={support.write_pool(root / 'pool.npz', classes=classes)}",
                "data.val_size=4",
            ]
    return overrides


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.slow
def test_every_experiment_runs_two_steps(ra, tmp_path, name):
    small = ["model.pretrained=false"] if "finetune" in name else ["model.depths=[1,1]", "model.widths=[4,4]"]
    short = ["trainer.max_steps=2", "eval.samples=2", *small, "output_dir=run"]
    if name == "imagenet_sat":  # Square would make 5,000 queries of a network whose answer never changes.
        short += ["eval.also.autoattack.suite=aa-compact"]
    ra("train", f"experiment={name}", *small_files(name, tmp_path / "data"), *short)
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["context"]["training"]["best_row"]["step"] in (1, 2) and result["samples"] == 2
    assert (tmp_path / "run/metrics.csv").read_text().splitlines()[-1].split(",")[1] == "2"


@pytest.mark.parametrize(
    "name", [name for name in EXPERIMENTS if not name.endswith(("laptop", "finetune", "sprint"))]
)
def test_recipes_state_their_source_and_leave_the_model_open(name):
    config = load_config("train", [f"experiment={name}", "data.generated=x"])
    assert (
        config["recipe"]["source"]
        and config["recipe"]["assumed"]
        and config["model"]["name"] == "ra_wrn_tiny"
    )
    assert config["data"]["_target_"].endswith(name.split("_")[0] if "tiny" not in name else "tiny_imagenet")
    assert config["recipe"]["published"] or name in ("tiny_imagenet_nares", "cifar10_nares_split")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("experiment=cifar10_sat", "trains ra_wrn_tiny"),
        (
            "experiment=cifar10_sat model=wrn28_10 optimizer=adamw",
            "optimizer.lr=0.1, optimizer.weight_decay=0.0005",
        ),
        ("experiment=cifar10_sat model=wrn28_10 method=trades", "method.batchnorm=train"),
        ("experiment=cifar10_sat model=wrn28_10 optimizer=sgd method=sat", None),
        (
            "experiment=cifar10_sat model=wrn28_10 optimizer=adamw optimizer.lr=1 optimizer.weight_decay=0",
            None,
        ),
        ("experiment=digits_laptop method=trades", None),
    ],
)
def test_what_a_recipe_leaves_open_or_carries_over_is_said(typed, expected):
    said = recipe_warnings([typed.split()], None)
    assert len(said) == bool(expected) and all(expected in line for line in said)


@pytest.mark.slow
def test_a_dry_run_says_so_once(ra):
    sweep = ["-m", "experiment=cifar10_sat", "model=wrn10_1", "optimizer=sgd,adamw", "seed=range(2)"]
    assert ra("train", *sweep, "--dry-run").err.count("optimizer=adamw takes optimizer.lr=0.1") == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", ["optimizer=adamw", "-m optimizer=adamw seed=0,1"])
def test_a_run_and_a_sweep_say_so(ra, tmp_path, how):
    short = [*small_files("cifar10_laptop", tmp_path / "data"), *support.TINY_MODEL, "trainer.max_steps=1"]
    assert ra("train", "experiment=cifar10_laptop", *how.split(), *short).err.count("optimizer.lr=0.2") == 1


@pytest.mark.parametrize("choice", ["optimizer=sgd", "method=trades", "method=fgsm_pgi", "schedule=cosine"])
def test_the_sprint_takes_any_other_choice(choice):
    group, values = choice.partition("=")[0], load_config("train", ["experiment=cifar10_sprint", choice])
    assert TrainConfig.parse(values).build_method(support.smooth_mlp()).configure_optimizers()
    assert values[group] == load_config("train", [choice, "method.eps_warmup_epochs=0.4"])[group]


def test_a_swept_size_drops_imagenets_resize():
    jobs = plan_sweep(["data=imagenet", "data.root=images", "data.size=32,64"], None).jobs
    chosen = [load_config("train", overrides)["data"] for overrides in jobs.values()]
    assert [(data["size"], data["resize"]) for data in chosen] == [(32, None), (64, None)]
