"""The papers' recipes, held to values that were worked out from their authors' code."""

import copy
import functools
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import support
import timm
import torch
import torch.nn.functional as F
from configs import config_of, jobs_of
from lightning import Callback
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler

from lightning_modules.data import Augmentation
from lightning_modules.jobs.build import build, build_method
from lightning_modules.jobs.compose import load_config
from lightning_modules.methods.schedules import ScheduledRates
from ra_blocks import Result, load_model

EXPERIMENTS = sorted(path.stem for path in (support.ROOT / "conf/experiment").glob("*.yaml"))


@functools.cache
def recipe(name, *overrides):
    return config_of(
        f"experiment={name}", "trainer.max_steps=-1", *overrides
    )  # With a length, it needs no network.


def network():
    layers = {
        "conv": nn.Conv2d(1, 2, 1),
        "norm": nn.BatchNorm2d(2),
        "slope": nn.PReLU(),
        "fc": nn.Linear(2, 2),
    }
    return nn.ModuleDict(layers)


def rates(config, epochs):
    """What the optimiser holds at each of `epochs`, which count from 0."""
    method, found = build_method(config, support.smooth_mlp()), []
    scheduled = ScheduledRates(optimizer := method.optimizer_settings.build(network()), method.schedule)
    for epoch in epochs:
        scheduled.apply(epoch, config.trainer.max_epochs)
        (rate,) = {group["lr"] for group in optimizer.param_groups}
        found.append(rate)
    return found


def torch_rates(scheduler, steps, **options):
    optimizer = torch.optim.SGD(network().parameters(), 1, momentum=0.9)
    schedule, found = scheduler(optimizer, **options), []
    for _ in range(steps - 1):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return found


# The last epoch at each rate and the first at the next. TRADES and MART count theirs from 1.
STEPPED = {
    "cifar10_sat cifar100_sat": (200, {99: 0.1, 100: 0.01, 149: 0.01, 150: 0.001}),
    "cifar10_trades cifar100_trades": (76, {73: 0.1, 74: 0.01, 75: 0.01}),
    "cifar10_mart cifar100_mart": (90, {73: 0.1, 74: 0.01, 88: 0.01, 89: 0.001}),
    "cifar10_nares cifar10_nares_split tiny_imagenet_nares": (100, {74: 0.1, 75: 0.01, 89: 0.01, 90: 0.001}),
    "imagenet_sat": (100, {0: 0.1, 29: 0.1, 30: 0.01, 59: 0.01, 60: 0.001, 89: 0.001, 90: 0.0001}),
}


@pytest.mark.parametrize(("name", "row"), [(n, row) for names, row in STEPPED.items() for n in names.split()])
def test_stepped_rates(name, row):
    config, (epochs, expected) = recipe(name), row
    assert config.trainer.max_epochs == epochs
    for within in (0.001, 0.99):
        assert rates(config, [epoch + within for epoch in expected]) == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("name", "epochs", "peak"),
    [
        ("cifar10_diffusion_1m", 400, 0.2),
        ("cifar100_diffusion_1m", 400, 0.2),
        ("cifar10_diffusion_50m", 2000, 0.4),
    ],
)
def test_wang_et_al_step_one_cycle_once_an_epoch(name, epochs, peak):
    theirs = torch_rates(lr_scheduler.OneCycleLR, epochs, max_lr=peak, pct_start=0.025, total_steps=epochs)
    chosen = [0, 4, 9, 10, 50, epochs // 2, epochs - 2]
    assert rates(recipe(name), [e + 0.5 for e in chosen]) == pytest.approx(
        [theirs[e] for e in chosen], rel=1e-4
    )


def test_the_fast_at_benchmark_steps_one_cycle_once_an_epoch():
    theirs, chosen = (
        torch_rates(lr_scheduler.OneCycleLR, 100, max_lr=0.1, total_steps=100),
        [0, 15, 29, 60, 98],
    )
    assert rates(recipe("cifar10_fgsm_pgi"), [e + 0.5 for e in chosen]) == pytest.approx(
        [theirs[e] for e in chosen], rel=1e-4
    )


def test_wong_et_al_rise_and_fall_over_the_steps():
    theirs = torch_rates(lr_scheduler.CyclicLR, 300, base_lr=0, max_lr=0.2, step_size_up=150)
    chosen = [0, 37, 150, 151, 298]
    assert rates(recipe("cifar10_fast_at"), [s / 10 for s in chosen]) == pytest.approx(
        [theirs[s] for s in chosen]
    )


def test_the_mnist_recipe_makes_the_updates_of_a_plain_loop(digit_batch, monkeypatch):
    images, labels = (part[:200] for part in digit_batch)
    batches = [*zip(F.interpolate(images, 28).double().split(100), labels.split(100), strict=True)]
    noise = 2 * torch.rand(20, 100, 1, 28, 28, generator=torch.Generator().manual_seed(0)).double() - 1
    draws, updates = iter(noise), []
    monkeypatch.setattr("ra_blocks.attacks.noise.uniform", lambda *_: next(draws).clone())

    class Record(Callback):
        def on_train_batch_end(self, trainer, method, *_):
            updates.append(parameters_to_vector(method.parameters()).detach())

    torch.manual_seed(0)
    plain = timm.create_model("wong_mnist").double()
    assert sum(p.numel() for p in plain.parameters()) == 166_406
    method = build_method(recipe("mnist_fast_at"), copy.deepcopy(plain))
    support.fit(
        method,
        torch.utils.data.DataLoader(batches, None),
        max_epochs=10,
        limit_val_batches=0,
        callbacks=[Record()],
    )

    adam = torch.optim.Adam(plain.parameters())
    for step, ((clean, classes), start, ours) in enumerate(zip(batches * 10, noise, updates, strict=True), 1):
        adam.param_groups[0]["lr"] = 0.005 * min(step / 8, (20 - step) / 12)
        noisy = (clean + 0.3 * start).requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(plain(noisy), classes), noisy)
        attacked = (noisy.detach() + 0.375 * slope.sign()).clamp(clean - 0.3, clean + 0.3).clamp(0, 1)
        adam.zero_grad()
        F.cross_entropy(plain(attacked), classes).backward()
        adam.step()
        torch.testing.assert_close(ours, parameters_to_vector(plain.parameters()), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "peak"),
    [
        ("model=ra_resnet50", 0.4),
        ("model=ra_wrn101_2", 0.25),
        ("model=timm model.name=ra_wrn101_2", 0.25),
        ("model=timm model.name=resnet18.a1_in1k", 0.4),
        ("model=nares", 0.4),
    ],
)
def test_only_the_peak_is_lower_for_the_largest_network(model, peak):
    epochs = [0.25, 1, 3, 6, 9, 12, 14.5]
    theirs = np.interp(epochs, [0, 1, 6, 12, 15], [0, peak, 0.04, 0.004, 0.0004])
    assert rates(recipe("imagenet_fast_at", *model.split()), epochs) == pytest.approx(theirs, rel=1e-4)


WEIGHTS = {"conv.weight", "fc.weight"}
ALL_BUT_NORMS = WEIGHTS | {"conv.bias", "fc.bias", "slope.weight"}
PADDED = {"crop_padding": 4, "flip": True}
ROTATED = PADDED | {"rotation": 15}
CROPPED = {"resized_crop": True, "flip": True}
SETTINGS = {
    "cifar10_sat": (5e-4, WEIGHTS, PADDED | {"pad_mode": "reflect"}),
    "cifar100_sat": (5e-4, WEIGHTS, ROTATED),
    "cifar10_trades": (2e-4, WEIGHTS, PADDED),
    "cifar100_trades": (2e-4, WEIGHTS, ROTATED),
    "cifar10_mart": (7e-4, WEIGHTS, PADDED),
    "cifar100_mart": (7e-4, WEIGHTS, ROTATED),
    "cifar10_diffusion_1m": (5e-4, ALL_BUT_NORMS, PADDED),
    "cifar10_diffusion_50m": (5e-4, ALL_BUT_NORMS, PADDED),
    "cifar100_diffusion_1m": (5e-4, ALL_BUT_NORMS, ROTATED),
    "cifar10_fast_at": (5e-4, ALL_BUT_NORMS | {"norm.weight", "norm.bias"}, PADDED),
    "cifar10_fgsm_pgi": (5e-4, ALL_BUT_NORMS | {"norm.weight", "norm.bias"}, PADDED),
    "cifar10_nares": (5e-4, WEIGHTS, PADDED),
    "cifar10_nares_split": (5e-4, WEIGHTS, PADDED),
    "tiny_imagenet_nares": (5e-4, WEIGHTS, PADDED),
    "mnist_fast_at": (0, WEIGHTS, {}),
    "imagenet_fast_at": (1e-4, WEIGHTS, CROPPED),
    "imagenet_sat": (1e-4, WEIGHTS, CROPPED | {"color_jitter": 0.1, "lighting": 0.05}),
}


def test_no_recipe_of_a_paper_is_left_out():
    assert set(EXPERIMENTS) - SETTINGS.keys() == {
        "cifar10_laptop",
        "digits_laptop",
        "mnist_laptop",
        "cifar10_finetune",
        "cifar10_sprint",
        "sprint",
    }


@pytest.mark.parametrize("name", SETTINGS)
def test_decayed_parameters_and_augmentation(name):
    config, model, (decay, decayed, augmentation) = recipe(name), network(), SETTINGS[name]
    groups = build_method(config, support.smooth_mlp()).optimizer_settings.build(model).param_groups
    by_id = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
    found = {key: by_id[id(parameter)] for key, parameter in model.named_parameters()}
    assert found == {key: decay * (key in decayed) for key in found}
    assert vars(Augmentation(**augmentation)).items() <= vars(config.data.augmentation()).items()


def test_the_phases_and_the_share_of_generated_images():
    phases = [tuple(phase.values()) for phase in recipe("imagenet_fast_at").data.options["phases"]]
    assert phases == [(0.4, 160, 128, 512, "bicubic"), (0.8, 352, 224, 224, "bicubic")]
    assert [recipe(f"cifar10_diffusion_{n}").data.options["generated_share"] for n in ("1m", "50m")] == [
        0.7,
        0.8,
    ]


@pytest.mark.parametrize(
    ("name", "steps", "step_sizes"), [("imagenet_fast_at", 10, [1, 1, 2]), ("imagenet_sat", 100, [1, 1, 1])]
)
def test_imagenet_is_scored_as_the_authors_score_it(name, steps, step_sizes):
    scoring = recipe(name).eval
    scores = [scoring.further[f"pgd{steps}_eps2"], scoring.main, scoring.further[f"pgd{steps}_eps8"]]
    assert [(score.eps, score.samples, score.options) for score in scores] == [
        (f"{eps}/255", None, {"steps": steps, "step_size": f"{size}/255"})
        for eps, size in zip((2, 4, 8), step_sizes, strict=True)
    ]


def cifar(classes=10):
    root = support.write_files(Path("cifar"), support.cifar_files(classes, "python"))
    return [f"data.root={root}", "data.batch_size=4", *support.TINY_MODEL, "validation.steps=1"]


def test_cifar100_has_its_own_statistics_unless_others_are_typed():
    own, typed = (
        recipe("cifar100_sat", *o).network_spec((3, 32, 32), 100) for o in ([], ["model.mean=[0.5]"])
    )
    assert own.mean == pytest.approx((0.5071, 0.4865, 0.4409), abs=1e-4) and set(typed.mean) == {0.5}


def test_a_run_begun_under_an_older_recipe_is_told_how_to_finish(ra, capsys):
    """The overrides of the first command stand for the recipe as it was."""
    command = ["train", "experiment=cifar100_sat", *cifar(100), "trainer.max_epochs=1", "output_dir=run"]
    command += ["method.steps=1", "eval.samples=2", "eval.suite=pgd"]
    ra(*command, "data.rotation=0", "data.pad_mode=reflect", "recipe.statistics=null")
    finished = Result.load("run/result.json")
    Path("run/result.json").unlink()
    message = ra(*command, fails="holds a run with another config").err.strip()
    advice = shlex.split(message.partition("as it was begun: ")[2])
    assert advice[0] == "ra" and "Going on from" in ra(*advice[1:]).out
    assert Result.load("run/result.json").protocol["weights_sha256"] == finished.protocol["weights_sha256"]


def test_further_evaluations_are_saved_and_reported(unsaved_figures, ra):
    also = ["eval.options.pgd.steps=3", "eval.also.half.eps=0.05", "eval.also.l2={norm:L2,eps:0.5,steps:2}"]
    ra("train", *support.QUICK, "eps=0.1", *also, "output_dir=run")
    results = [Result.load(f"run/{name}.json") for name in ("result", "evaluations/half", "evaluations/l2")]
    assert [(r.norm, r.eps, r.attacks[0]["name"], r.samples) for r in results] == [
        ("Linf", 0.1, "pgd-3", 11),
        ("Linf", 0.05, "pgd-3", 11),
        ("L2", 0.5, "pgd-2", 11),
    ]
    assert "Left out" not in ra("report", "run").out


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.options.pdg.steps=3", "Did you mean 'pgd'"),
        ("eval.options.pgd.step=3", "step"),
        ("eval.also.a.norm=L2", "set eval.also.a.eps too"),
        ("eval.also.a.suite=corruptions", "eval.also.a.suite"),
        ("data.rotation=200", "data.rotation"),
    ],
)
def test_bad_scoring_is_refused_before_training(ra, setting, message):
    ra("train", *support.QUICK, setting, "output_dir=run", fails=message)
    assert not Path("run/checkpoints").exists()


def test_a_report_sets_our_figures_beside_the_published_ones(unsaved_figures, ra):
    root = support.class_folders(Path("in"), ["train", "val"], ["n01", "n02"], size=(40, 50), suffix="JPEG")
    small = [f"data.root={root}", "data.size=32", "data.phases=[]", "data.batch_size=4", "data.workers=0"]
    small += ["model.depths=[1,1,1,1]", "model.widths=[2,2,2,2]", "trainer.max_steps=1"]
    ra("train", "experiment=imagenet_fast_at", "model=ra_resnet50", *small, "output_dir=run")
    ra("report", "run")
    rows = [line.split(",") for line in Path("run/report/tables/published.csv").read_text().splitlines()[1:]]
    main, low, high = (
        json.loads(Path(f"run/{name}.json").read_text())
        for name in ("result", "evaluations/pgd10_eps2", "evaluations/pgd10_eps8")
    )
    ours = [main["clean_accuracy"], *(result["robust_accuracy"] for result in (low, main, high))]
    assert [row[1] for row in rows] == ["clean", "pgd10_eps2", "pgd10", "pgd10_eps8"]
    assert [float(row[2]) for row in rows] == [62.02, 51.47, 39.65, 18.97]  # Table 1.
    assert [float(row[3]) for row in rows] == pytest.approx([100 * value for value in ours], abs=0.01)
    assert "trainer.max_steps=1" in Path("run/report/tables/published.csv").read_text()


def test_a_search_under_a_recipe_is_scored_cheaply(ra):
    short = [setting for setting in cifar() if setting not in support.TINY_MODEL]
    short += ["trainer.max_steps=1", "method.steps=1", "params=20K", "queries=1", "output_dir=s"]
    ra("search", "experiment=cifar10_sat", *short)
    assert Result.load(next(Path("s/trials").glob("*/result.json"))).suite == "fast"


def test_swin_t_trains_through_the_three_phases(ra):
    root = support.class_folders(Path("in"), ["train", "val"], ["n01", "n02"], count=2, suffix="JPEG")
    phases = [phase | {"batch_size": 2} for phase in recipe("imagenet_fast_at").data.options["phases"]]
    typed = json.dumps(phases, separators=(",", ":")).replace('"', "")
    small = [f"data.root={root}", f"data.phases={typed}", "data.batch_size=2", "data.val_size=2"]
    small += ["data.workers=0", "trainer.max_epochs=5", "trainer.check_val_every_n_epoch=5"]
    small += ["validation.steps=1", "eval.samples=1", "eval.options.pgd.steps=1", "eval.also=null"]
    swin = ["model=timm", "model.name=swin_tiny_patch4_window7_224"]
    swin += [
        "+model.args={embed_dim:4,depths:[2,2,2,2],num_heads:[1,1,1,1]}"
    ]  # Its windows, in a thin network.
    sizes = []

    def note(module, inputs):
        if type(module).__name__ == "SwinTransformer" and module.training:
            sizes.append(inputs[0].shape[-1])

    with nn.modules.module.register_module_forward_pre_hook(note):
        ra("train", "experiment=imagenet_fast_at", *swin, *small, "output_dir=run")
    assert list(dict.fromkeys(sizes)) == [128, 224, 288]
    assert load_model("run")(torch.rand(1, 3, 288, 288)).isfinite().all()


def small_files(name, root):
    """Overrides that point the experiment at small files in its data set's real layout."""
    overrides = [f"data.root={root}", "data.batch_size=4"]
    overrides += (
        ["model.pretrained=false"] if "finetune" in name else ["model.depths=[1,1]", "model.widths=[4,4]"]
    )
    if name.startswith("digits"):
        return []
    if name.startswith("mnist"):
        return [f"data.root={support.write_files(root, support.mnist_files())}"]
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
def test_every_experiment_builds_and_gives_a_batch(tmp_path, name):
    job = build(config_of(f"experiment={name}", *small_files(name, tmp_path / "data")))
    images, labels, *_ = next(iter(job.data.train_dataloader()))
    assert job.method.configure_optimizers() and len(job.model(images)) == len(labels)


@pytest.mark.parametrize("name", ["cifar10_diffusion_1m", "imagenet_sat"])
def test_an_experiment_runs_two_steps(ra, tmp_path, name):
    short = ["trainer.max_steps=2", "eval.samples=2", "output_dir=run"]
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
    config = recipe(name).values
    assert (
        config["recipe"]["source"]
        and config["recipe"]["assumed"]
        and config["model"]["name"] == ("wong_mnist" if name == "mnist_fast_at" else "ra_wrn_tiny")
    )
    assert config["data"]["_target_"].endswith(name.split("_")[0] if "tiny" not in name else "tiny_imagenet")
    assert config["recipe"]["published"] or name in ("tiny_imagenet_nares", "cifar10_nares_split")


@pytest.mark.parametrize("choice", ["optimizer=sgd", "method=trades", "method=fgsm_pgi", "schedule=cosine"])
def test_the_sprint_takes_any_other_choice(choice):
    group, config = choice.partition("=")[0], recipe("cifar10_sprint", choice)
    assert build_method(config, support.smooth_mlp()).configure_optimizers()
    assert config.values[group] == load_config("train", [choice, "method.eps_warmup_epochs=50%"])[group]


def test_a_swept_size_drops_imagenets_resize():
    jobs = jobs_of("data=imagenet", "data.root=images", "data.size=32,64")
    chosen = [load_config("train", overrides)["data"] for overrides in jobs.values()]
    assert [(data["size"], data["resize"]) for data in chosen] == [(32, None), (64, None)]
