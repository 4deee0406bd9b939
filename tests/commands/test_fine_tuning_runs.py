"""The defaults of a run that starts from trained weights, and the sprint on any data."""

from pathlib import Path

import pytest
import timm
import torch
from configs import config_of
from support import class_folders, random_images, same_tensors

from lightning_modules.jobs.build import build
from ra_blocks import Result, cost, get_spec, load_model
from ra_blocks.models.presets import sized_spec

TRAINED = ["model=timm", "model.name=resnet18.a1_in1k"]
SHORT = ["data.train_size=64", "data.val_size=20", "trainer.max_epochs=1", "validation.steps=1"]
SHORT += ["eval.samples=5", "eval.suite=pgd"]


def recipe_of(*typed, config_dir=None):
    values = config_of(*typed, config_dir=config_dir).values
    method, optimizer = values["method"], values["optimizer"]
    name = method["_target_"].rpartition(".")[2]
    return name, method.get("steps"), method["eps_warmup_epochs"], optimizer["name"], optimizer["lr"]


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("", ("NFGSM", None, "40%", "scaled_adamw", None)),
        ("model.pretrained=false", ("SAT", 10, 0, "sgd", 0.1)),
        (
            "model.pretrained=false init_from=ra_wrn_tiny.digits",
            ("NFGSM", None, "40%", "scaled_adamw", None),
        ),
        ("norm=L2 eps=0.5", ("SAT", 3, "40%", "scaled_adamw", None)),
        ("method=trades", ("TRADES", 10, "40%", "scaled_adamw", None)),
        ("method.steps=2 optimizer.lr=0.003", ("SAT", 2, "40%", "scaled_adamw", 0.003)),
        ("method.eps_warmup_epochs=0 method.label_smoothing=0.1", ("NFGSM", None, 0, "scaled_adamw", None)),
        ("optimizer=sgd", ("NFGSM", None, "40%", "sgd", 0.1)),
        ("optimizer.nesterov=true", ("NFGSM", None, "40%", "sgd", 0.1)),
        ("optimizer.name=lamb", ("NFGSM", None, "40%", "lamb", None)),
        ("experiment=cifar10_sat", ("SAT", 10, 0, "sgd", 0.1)),
    ],
)
def test_trained_weights_get_the_recipe_for_what_is_unset(typed, wanted):
    assert recipe_of(*TRAINED, *typed.split()) == wanted


@pytest.mark.parametrize(
    ("typed", "smoothing"), [([], 0.2), (["method.label_smoothing=0"], 0), (["method=mart"], 0)]
)
def test_labels_are_smoothed_where_no_loss_was_chosen(typed, smoothing):
    assert config_of(*TRAINED, *typed).method["label_smoothing"] == smoothing


def test_the_users_own_files_count_as_set_and_as_a_start():
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [override /optimizer: muon]")
    assert recipe_of(*TRAINED, "experiment=mine", config_dir="own")[2:4] == ("40%", "muon")
    Path("net.py").write_text(
        "import timm\ndef build(**args): return timm.create_model('ra_wrn_tiny.digits', **args)"
    )
    for pretrained, optimizer in (("true", "scaled_adamw"), ("false", "sgd")):
        assert (
            recipe_of("model=python", "model.file=net.py", f"+model.args.pretrained={pretrained}")[3]
            == optimizer
        )


@pytest.fixture
def hub():
    """Weights for 1,000 classes and 160 px, whose network shrinks 32 px to one."""
    timm.models.save_for_hf(timm.create_model("test_resnet"), "hub", safe_serialization=True)
    return [
        "model=timm",
        "model.name=local-dir:hub",
        "data=folder",
        f"data.root={class_folders(Path('photos'))}",
    ]


@pytest.mark.parametrize(
    ("typed", "is_fitted"),
    [
        ("data.size=32", True),
        ("data.size=64", False),
        ("data.size=32 model.retrofit=false", False),
        ("data.size=32 model.pretrained=false", False),
    ],
)
def test_only_trained_weights_on_small_images_are_retrofitted_unasked(hub, typed, is_fitted):
    network = build(config_of(*hub, *typed.split())).model.network
    assert hasattr(network, "retrofit_edits") == is_fitted
    assert network.fc.weight.any() == ("pretrained" in typed)


@pytest.mark.parametrize("recipe", ["experiment=cifar10_finetune", "++recipe={published:{mine:{clean:99}}}"])
def test_a_recipe_keeps_its_network(hub, recipe):
    network = build(config_of(recipe, *hub, "data.size=32", "trainer.max_epochs=1")).model.network
    assert not hasattr(network, "retrofit_edits") and network.fc.weight.any()


def test_a_last_layer_that_a_file_supplies_is_kept(hub):
    classes = len(build(config_of(*hub)).data.classes)
    torch.save((mine := timm.create_model("test_resnet", num_classes=classes)).state_dict(), "mine.pt")
    job = build(config_of(*hub, "+model.args.checkpoint_path=mine.pt"))
    assert torch.equal(job.model.network.fc.weight, mine.fc.weight)


def test_a_fine_tuned_run_says_so_resumes_and_is_trained_on(ra, hub):
    command = ["train", *hub, *SHORT[2:], "data.size=32"]
    said = ra(*command, "output_dir=run").out
    for line in ("so conv1.0 has stride 1", "It does so at once", "Optimiser: scaled_adamw, lr 0.002"):
        assert line in said
    assert "rises over 0.4 epoch" in said and "Augmentation: none" in said
    first, images = load_model("run"), random_images(2, 3, 32, 32)
    assert "finished already" in ra(*command, "output_dir=run").out
    Path("run/result.json").unlink()
    assert "Going on from" in ra(*command, "output_dir=run").out
    assert torch.equal(load_model("run")(images), first(images))

    further = [word.replace("local-dir:hub", "test_resnet") for word in command[1:]]
    model = build(config_of(*further, "init_from=run")).model.eval()
    assert same_tensors(model.state_dict(), first.state_dict()) and torch.equal(model(images), first(images))
    ra("export", "checkpoint=run", "output_dir=export")
    assert torch.equal(load_model("export")(images), first(images))


def test_the_sprint_is_cifar10s_on_such_data():
    assert sized_spec((32, 32), 10) == get_spec("ra_edge_s")


@pytest.mark.parametrize(
    "size", [(4, 4), (8, 8), (16, 16), (28, 28), (40, 100), (64, 64), (224, 224), (600, 600)]
)
@pytest.mark.parametrize("classes", [2, 100, 5000])
def test_the_sprints_network_fits_the_images_and_classes(size, classes):
    spec = sized_spec(size, classes).replace(input_size=size, num_classes=classes)
    features = timm.create_model("ra_net", spec=spec.to_dict(), device="meta").forward_features(
        torch.zeros(2, 3, *size, device="meta")
    )
    assert features.shape[1] >= min(2 * classes, 512)
    assert 2 <= features.shape[2] <= (4 if size[0] < 112 else 7) or not 8 <= size[0] <= 224
    assert cost(spec).macs < 2e9 or size[0] > 224


@pytest.mark.parametrize(
    ("typed", "epochs", "crops"),
    [([], 15, True), (["trainer.max_epochs=3"], 3, False), (["trainer.max_steps=2100"], 100, True)],
)
def test_the_sprints_length_follows_the_data(typed, epochs, crops):
    job = build(config_of("experiment=sprint", "data=digits", *typed))
    assert job.trainer.max_epochs == epochs and ("crop" in job.data.augmentation.describe()) == crops


def test_the_sprint_needs_nothing_but_a_folder(ra):
    command = ["train", "experiment=sprint", f"data.root={class_folders(Path('photos'))}", "output_dir=run"]
    assert "Augmentation: none" in ra(*command, "eval.suite=pgd").out
    assert Result.load("run/result.json").context["training"]["epochs"] == 15
    assert "finished already" in ra(*command, "eval.suite=pgd").out
    assert build(config_of(*command[1:-1], "model.activation=gelu")).model.spec.activation == "gelu"
