"""ONNX files: what they compute without PyTorch, what they say of themselves, and what is refused."""

import dataclasses
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from home_made import PreActResNet, with_statistics
from PIL import ExifTags, Image
from processes import run_process
from support import QUICK, ROOT, TINY, TINY_MODEL, Then, linear_model, random_images, save_image, snapshot

from lightning_modules import FastAT
from lightning_modules.data import read_folder
from lightning_modules.data.image_files import ImageFiles
from ra_blocks import (
    InputError,
    RaNet,
    Result,
    TimmClassifier,
    evaluate,
    export_model,
    load_model,
    relax,
    retrofit,
)
from ra_blocks.models.loading import HEADER, header

MANUAL = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)[0]
SHORT = [word for word in QUICK if word not in TINY_MODEL]
IMAGES = random_images(5, 1, 8, 8)

WITHOUT_TORCH = """import sys
sys.modules["torch"] = None  # Importing it now fails.
import numpy, onnxruntime
for name in sys.argv[1:]:
    session, images = onnxruntime.InferenceSession(f"{name}/model.onnx"), numpy.load(f"{name}/images.npy")
    for size in (1, len(images)):
        batches = numpy.split(images, len(images) // size)
        logits = [session.run(["logits"], {"pixels": batch})[0] for batch in batches]
        numpy.save(f"{name}/{size}.npy", numpy.concatenate(logits))
print([name for name, module in sys.modules.items() if module and name.startswith(("torch", "ra_blocks"))])"""


def metadata(file):
    stored = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in stored.items()}


def assert_computes(file, model, images=IMAGES):
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"pixels": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-5, rtol=1e-4)


def manual():
    exec(MANUAL, names := {"__name__": "predict"})
    return names


def test_four_kinds_of_network_predict_the_same_without_torch(tmp_path, cold):
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=10)
    relax(resnet := retrofit(resnet, input_size=32, verbose=False), 0.5)
    relax(own := retrofit(PreActResNet(channels=1), se_ratio=None, verbose=False), 0.5)  # It calls F.relu.
    ours = RaNet(TINY.replace(se_ratio=2, activation="pssilu"))
    networks = {
        "ra": (with_statistics(ours, 8, 1).to(memory_format=torch.channels_last), (1, 8, 8)),
        "resnet": (with_statistics(resnet), (3, 32, 32)),
        "vit": (TimmClassifier("test_vit", input_size=(32, 48), depth=1, num_classes=10), (3, 32, 48)),
        "own": (with_statistics(own, 8, 1), (1, 8, 12)),
    }
    for name, (network, shape) in networks.items():
        images = {} if name in ("ra", "vit") else {"images": random_images(2, *shape)}
        before = snapshot(network.train())
        export_model(network, name, format="onnx", **images)
        assert snapshot(network) == before
        assert [path.name for path in Path(name).iterdir()] == ["model.onnx"]
        assert not re.search(rb"\.py\b|site-packages|stack_trace", Path(name, "model.onnx").read_bytes())
        np.save(f"{name}/images.npy", random_images(37, *shape, seed=1))

    assert run_process(sys.executable, "-c", WITHOUT_TORCH, *networks, cwd=tmp_path).stdout == "[]\n"
    for name, (network, shape) in networks.items():
        wanted = network.eval()(random_images(37, *shape, seed=1))
        for size in (1, 37):
            found = torch.from_numpy(np.load(f"{name}/{size}.npy"))
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
            assert torch.equal(found.argmax(1), wanted.argmax(1))


def save_photographs(folder, sizes):
    for number, size in enumerate(sizes):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 1 + number % 8
        save_image(folder / f"{number:02}.jpg", size, seed=sum(str(folder).encode()) + number, exif=exif)
    return sorted(folder.iterdir())


def test_a_run_on_a_folder_reaches_a_prediction(ra, tmp_path):
    classes = ['a, "b"', "chat noir é", "猫's"]
    for split in ("train", "test"):
        for name in classes:
            save_photographs(Path("photos", split, name), [(30, 41), (52, 23)] * 4)
    quick = [word for word in QUICK if not word.startswith("data.")]
    data = ["data=folder", "data.root=" + str(tmp_path / "photos"), "data.size=15", "data.batch_size=8"]
    ra("train", *quick, *data, "method=natural", "averaging.decay=0.5", "output_dir=run")
    printed = ra("export", "format=onnx", "checkpoint=run")
    assert printed.out == "Wrote exports/run.onnx, with 1 measured result(s) in its metadata.\n"
    assert re.fullmatch(r"Compared .* 8 test image.* attacked, at batch sizes \[1, 3, 16\].*\n", printed.err)
    assert str(tmp_path).encode() not in Path("exports/run.onnx").read_bytes()

    meta, result = metadata("exports/run.onnx"), Result.load("run/result.json")
    assert meta["classes"] == classes and meta["weights_sha256"] == result.protocol["weights_sha256"]
    keys = ("clean_accuracy", "robust_accuracy", "suite", "eps", "norm", "samples", "is_suspect")
    assert [meta["results"][0][key] for key in keys] == [getattr(result, key) for key in keys]

    images, files = read_folder("photos", size=15).test[:], sorted(Path("photos/test").glob("*/*"))
    averaged, live, code = load_model("run"), load_model("run", weights="live"), manual()
    assert np.array_equal(np.concatenate([code["prepare"](file, meta) for file in files]), images)
    assert_computes("exports/run.onnx", averaged, images)
    assert not torch.allclose(averaged(images), live(images), atol=1e-4)
    assert code["predict"]("exports/run.onnx", files[0]) == classes[averaged(images)[0].argmax()]


@pytest.mark.parametrize("resize", [None, False, 17, [18, 25]])
@pytest.mark.parametrize(("size", "channels"), [((15, 15), 3), ((16, 16), 3), ((9, 14), 1)])
def test_the_manual_prepares_photographs_as_the_reader_does(size, channels, resize):
    files = save_photographs(Path("photos"), np.random.default_rng(0).integers(6, 70, (24, 2)))
    Image.open(files[0]).convert("RGBA").rotate(30).save("transparent.png")
    files.append("transparent.png")
    meta = {"size": size, "channels": channels, "resize": resize, "interpolation": "bicubic"}
    wanted, prepare = ImageFiles(files, **meta)[torch.arange(len(files))] / 255, manual()["prepare"]
    assert np.array_equal(np.concatenate([prepare(file, meta) for file in files]), wanted)


OWN = """from torch import nn

class Mine(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)).relu() * self.scale

def make(scale=1):
    (network := Mine(64, 10)).scale = scale
    return network
"""


def test_a_run_of_ones_own_network_keeps_its_result(ra):
    Path("my net.py").write_text(OWN)
    model = ["model=python", "model.file=my net.py", "model.function=make"]
    ra("train", *SHORT, *model, "+model.args.scale=2", "model.retrofit.stem=false", "output_dir=run")
    export = ["export", "format=onnx", "checkpoint=run"]
    refusal = ra(*export, fails="is never run").err
    assert ra(*export, *model, fails="is never run").err == refusal and not Path("exports").exists()
    command = shlex.split(refusal.partition(": ra ")[2])
    assert "with 1 measured" in ra(*command).out

    exec(OWN, names := {})
    with pytest.raises(InputError, match="into="):
        export_model("run", "python.onnx")
    network = retrofit(names["make"](2), stem=False, input_size=(1, 8, 8), verbose=False)
    (result,) = export_model("run", "python.onnx", into=network)
    assert metadata("python.onnx") == metadata("exports/run.onnx")
    assert metadata("python.onnx")["results"][0]["robust_accuracy"] == result.robust_accuracy
    assert_computes("exports/run.onnx", network)

    Path("my net.py").write_text(OWN.replace("* self.scale", "* -self.scale"))
    assert "with 0 measured" in ra(*command, "output_dir=edited").out
    assert metadata("edited/model.onnx")["results"] is None


def test_a_run_whose_images_are_gone_is_compared_on_noise(ra):
    for name in ("train/a", "train/b", "test/a", "test/b"):
        save_photographs(Path("photos", name), [(8, 8)] * 6)
    Path("mine.py").write_text("import support\ndef build(): return support.linear_model(192, 2)\n")
    model, quick = ["model=python", "model.file=mine.py"], [w for w in SHORT if not w.startswith("data.")]
    ra("train", *quick, *model, "data=folder", "data.root=photos", "data.batch_size=4", "output_dir=run")
    shutil.rmtree("photos")
    printed = ra("export", "checkpoint=run", *model, "output_dir=mine.onnx")
    assert "8 seeded noise image" in printed.err and "with 1 measured" in printed.out


def test_a_loaders_normalisation_goes_into_the_graph():
    model = linear_model(64, 10)
    torch.save({HEADER: header(model, weights=model.state_dict(), loader={"mean": [0.3], "std": [0.2]})}, "w")
    export_model("w", "saved.onnx", into=linear_model(64, 10, seed=1), images=IMAGES)
    export_model(FastAT(model, mean=0.3, std=0.2), "method.onnx", images=IMAGES[:1])
    for file in ("saved.onnx", "method.onnx"):
        assert_computes(file, lambda images: model((images - 0.3) / 0.2))


def test_timms_weights_bring_their_normalisation_resizing_and_classes():
    network = timm.create_model("test_vit", depth=1).eval()
    timm.models._hub.save_for_hf(network, "theirs", model_args={"depth": 1}, safe_serialization=True)
    export_model("local-dir:theirs", "vit.onnx")
    meta, config = metadata("vit.onnx"), timm.data.resolve_model_data_config(network)
    assert (meta["classes"][0], meta["descriptions"][0]) == ("n01440764", "tench, Tinca tinca")
    save_image(Path("photo.jpg"), (203, 311))
    pixels = torch.from_numpy(manual()["prepare"]("photo.jpg", meta))
    normalised = timm.data.create_transform(**config)(Image.open("photo.jpg"))[None]
    assert torch.equal((pixels - 0.5) / 0.5, normalised)
    assert_computes("vit.onnx", lambda _: network(normalised), pixels)


def test_a_compiled_network_in_memory_states_only_what_it_was_given():
    model = Then(linear_model(64, 2), after=lambda logits: {"logits": logits, "other": logits.sum()})
    result = evaluate(model, IMAGES, torch.zeros(5).long(), eps=0.1, suite="pgd", steps=1, checks="none")
    doubted = dataclasses.replace(result, warnings=["Doubt"], warning_codes={"Doubt": "black_box"})
    export_model(torch.compile(model, backend="eager"), "m.onnx", results=[doubted], classes=["no", "yes"])
    meta = metadata("m.onnx")
    assert meta["results"][0]["is_suspect"] and meta["classes"] == ["no", "yes"]
    assert (meta["size"], meta["interpolation"]) == ([8, 8], None)
    assert_computes("m.onnx", model.model)
    with pytest.raises(InputError, match="not measured on"):
        export_model(linear_model(64, 2, seed=1), "other.onnx", results=[result])


def test_a_network_that_calls_len_and_has_no_gradient_is_exported():
    model = Then(linear_model(64, 1000), before=lambda x: (x > 0.5).float().view(len(x), -1))
    export_model(model, "m.onnx", images=IMAGES)
    assert_computes("m.onnx", model)
    assert metadata("m.onnx")["classes"] is None


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda x: x + 0.1 * torch.randn_like(x), "is random"),
        (lambda x: x * torch.nan, "not finite"),
        (lambda x: 1 - x if x.mean() > 2 else x, "must not branch"),
        (lambda x: 1 - x if x.shape[0] > 100 else x, "must not branch"),
        (lambda x: 1 - x if x.shape[0] == 1 else x, "At batch size 1"),
        # It differs only where an attack has moved a pixel.
        (lambda x: x + 9 * (x - 0.5) if torch.compiler.is_exporting() else x, "differ from the network's"),
    ],
)
def test_a_network_that_no_file_equals_is_refused_in_silence(before, message, tmp_path, capfd):
    with pytest.raises(InputError, match=message):
        grey = torch.full_like(IMAGES, 0.5) if message.startswith("differ") else IMAGES
        export_model(Then(linear_model(64, 10), before=before), "new/out", format="onnx", images=grey)
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "size of the network's images"),
        ({"images": IMAGES * 255}, r"lie in \[0, 1\]"),
        ({"images": IMAGES[0]}, r"\(N, C, H, W\)"),
        ({"images": IMAGES, "classes": ["one"]}, "1 class names"),
        ({"images": IMAGES, "format": "timm"}, "is for format='onnx'"),
        ({"format": "onx"}, "Did you mean 'onnx'"),
        ({"activation": "relu"}, "built from a file"),
        ({"into": linear_model(64, 10)}, "weights of a run or a file"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        export_model(linear_model(64, 10), "m.onnx", **options)


def test_the_command_overwrites_nothing_and_names_the_missing_extra(ra, monkeypatch):
    export = ["export", "checkpoint=ra_wrn_tiny.digits"]
    Path("taken.onnx").write_text("mine")
    ra(*export, "output_dir=taken.onnx", fails="exists already")
    ra(*export, "model=python", fails="Only format=onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    ra(*export, "format=onnx", fails='pip install ".[onnx]"')
    assert Path("taken.onnx").read_text() == "mine"
