"""That each faster path computes what the plain one does. How fast they are is for `make bench`."""

import copy
import platform
import sys

import pytest
import torch
from processes import run_process
from support import LEARNS, QUICK, TINY, fit

from lightning_modules import SAT, TRADES, FastAT
from lightning_modules.callbacks import BestAndLast, Speed, WeightAveraging
from lightning_modules.data import Augmentation, ImageData, Split
from ra_blocks import RaNet, evaluate, load_model
from ra_blocks.attacks import APGD, FGSM
from ra_blocks.attacks.noise import image_generators
from ra_blocks.core.devices import Compiled, prefers_channels_last

WIDE = TINY.replace(widths=[16, 16])


@pytest.fixture
def traced():
    """Compiles as far as the graphs, whose list it gives. `make bench` covers the generated code."""
    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        yield graphs


def test_targets_that_share_a_batch_find_the_same_images(trained, digit_batch):
    images, labels = (values[:40] for values in digit_batch)
    model, sizes = copy.deepcopy(trained).double(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    found, calls = [], []
    for size in (None, 100):
        attack = APGD(0.15, loss="targeted", steps=5, batch_size=size)
        found.append(attack(model, images.double(), labels, generator=image_generators(range(40), 0)))
        calls.append(len(sizes) - sum(calls))
    torch.testing.assert_close(*found)
    assert 5 < (model(found[0]).argmax(1) == labels).sum() < 35
    assert max(sizes) <= 100 and calls[1] < calls[0] / 2


def test_a_network_that_would_crash_in_channels_last_is_kept_from_it(ra):
    narrow, cpu = RaNet(TINY.replace(widths=[4, 8])), torch.device("cpu")
    assert prefers_channels_last(RaNet(WIDE), cpu) and not prefers_channels_last(narrow, cpu)
    ra("train", *QUICK, "speed.channels_last=true", "trainer.accelerator=cpu", fails="crashes PyTorch")


def test_shrinking_batches_compile_once(traced, trained, digit_batch):
    plain, compiled = (evaluate(trained, *digit_batch, eps=0.15, compile=switch) for switch in (False, True))
    assert len(traced) == 1 and (plain.robust != compiled.robust).sum() <= 1
    x = digit_batch[0][:100]
    torch.testing.assert_close(Compiled(trained, batch_size=128)(x), trained(x))


def test_one_process_compiles_any_number_of_networks(traced):
    for width in range(1, 11):
        Compiled(torch.nn.Linear(width, 2))(torch.rand(3, width))
    assert len(traced) == 10


@pytest.mark.parametrize("kind", [SAT, TRADES])  # They attack in training mode, and in eval mode.
def test_training_takes_the_same_steps_on_each_path(traced, digits, kind):
    torch.manual_seed(0)
    # At TRADES's usual start of 0.001, rounding alone decides the sign of the first gradient in places.
    start, weights = RaNet(WIDE), []
    for speed in ([], [Speed(channels_last=True)], [Speed(channels_last=False, compile=True)]):
        method = kind(
            copy.deepcopy(start), eps=0.1, steps=2, start_std=0.05, seed=0, validation_attack=FGSM(0.1)
        )
        fit(
            method,
            ImageData(digits, batch_size=32, train_size=96, val_size=10),
            callbacks=speed,
            max_epochs=1,
        )
        assert all(parameter.is_contiguous() for parameter in method.parameters())
        weights.append(method.state_dict())
    assert 0 < len(traced) <= 4
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_checkpoint_crosses_between_compiled_and_plain(traced, digits, compiled_first):
    for epochs, fast in ((1, compiled_first), (2, not compiled_first)):
        method, callbacks = (
            FastAT(RaNet(WIDE), eps=0.1, validation_attack=FGSM(0.1)),
            [Speed(fast, fast), WeightAveraging(), BestAndLast("c")],
        )
        data = ImageData(digits, batch_size=32, train_size=64, val_size=10)
        fit(
            method,
            data,
            callbacks=callbacks,
            max_epochs=epochs,
            ckpt_path="c/last.ckpt" if epochs > 1 else None,
        )
        torch.testing.assert_close(load_model("c/last.ckpt").state_dict(), method.scored_model.state_dict())
    assert traced and method.global_step == 4


def test_without_a_compiler_the_run_says_so_and_goes_on(tmp_path):
    script = """import sys, torch._inductor.config, lightning_modules.cli
torch._inductor.config.cpp.cxx = ("no-compiler",)
sys.exit(lightning_modules.cli.main(sys.argv[1:]))"""
    command = ["train", *LEARNS, "speed.compile=true", "trainer.accelerator=cpu", "output_dir=r"]
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = run_process(sys.executable, "-c", script, *command, cwd=tmp_path, env=env)
    (line,) = done.stderr.splitlines()
    assert "runs uncompiled" in line and "compiler" in line and (tmp_path / "r/result.json").exists()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_used_again(tmp_path):
    script = """import resource, torch, ra_blocks
def faults():
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [torch.ones(2**20) for _ in range(30)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
assert ra_blocks.keep_freed_memory()
print(faults())"""
    assert int(run_process(sys.executable, "-c", script, cwd=tmp_path).stdout) < 30 * 1024 / 10


def test_batches_are_made_on_the_device_that_holds_the_images():
    split = Split(torch.zeros(6, 3, 8, 8, dtype=torch.uint8), torch.arange(6)).on(torch.device("meta"))
    batch = Augmentation(crop_padding=2, flip=True, lighting=0.1)(
        split.take(torch.arange(4)), torch.Generator()
    )
    assert batch.is_meta and batch.shape == (4, 3, 8, 8)
