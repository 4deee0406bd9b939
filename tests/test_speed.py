"""That each faster path computes what the plain one does. How fast they are is for `make bench`."""

import copy
import functools
import platform
import sys

import pytest
import torch
from processes import RA, run_process
from support import LEARNS, QUICK, TINY, fit
from timm.layers import StdConv2d

from benchmarks.speed import table
from lightning_modules import MART, SAT, TRADES, FastAT
from lightning_modules.callbacks import BestAndLast, Speed, WeightAveraging
from lightning_modules.data import Augmentation, ImageData, Split
from ra_blocks import RaNet, Result, evaluate, get_spec, load_model
from ra_blocks.attacks import APGD
from ra_blocks.attacks.noise import image_generators
from ra_blocks.io.text import write_json
from ra_blocks.speed import frozen
from ra_blocks.speed.channels_last import prefers_channels_last
from ra_blocks.speed.compiling import Compiled

WIDE = TINY.replace(widths=[16, 16])


@pytest.fixture
def traced():
    """Compiles as far as the graphs, whose list it gives. `make bench` covers the generated code."""
    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        yield graphs


@pytest.fixture(autouse=True)
def frozen_passes_at_any_size(monkeypatch):
    monkeypatch.setattr(frozen, "_FEWEST_VALUES", 0)


def with_statistics(spec, **options):
    torch.manual_seed(0)
    model = RaNet(spec, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.3, 1.2)
    return model.eval()


@pytest.mark.parametrize("name", ["ra_wrn_tiny", "ra_resnet_tiny", "wrn10_1"])
@pytest.mark.parametrize("stem", ["postponed", "patchify"])
def test_the_copy_for_attacks_has_the_same_logits_and_gradients(name, stem):
    model = with_statistics(get_spec(name).replace(stem=stem)).double()
    twin, x = model.copy_for_attacks(), torch.rand(2, 3, 33, 33, dtype=torch.double, requires_grad=True)
    assert repr(twin).count("BatchNorm") < repr(model).count("BatchNorm")
    torch.testing.assert_close(twin(x), model(x))
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (twin, model)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"widths": [4, 6, 40], "in_chans": 1},
        {"se_residual": True, "se_activation": "psilu", "activation": "pssilu"},
        {"se_ratio": None, "padding": "symmetric", "omit_activations": [1], "stem": "resnet"},
    ],
)
def test_a_frozen_pass_has_autograds_logits_gradients_and_statistics(changes, training):
    spec = get_spec("ra_wrn_tiny").replace(**changes)
    model = with_statistics(spec, drop_path_rate=0.5).double().train(training).requires_grad_(False)
    x, found = torch.rand(5, spec.in_chans, 19, 22, dtype=torch.double, requires_grad=True), []
    twin = copy.deepcopy(model)
    assert frozen.FrozenPass.suits(twin, x.device)
    twin.stages[0][0].forward = None  # The pass must not fall back on the blocks.
    for network in (model, frozen.FrozenPass(twin)):
        torch.manual_seed(0)
        logits = network(x)
        found.append((logits, torch.autograd.grad(logits.square().sum(), x)[0]))
    torch.testing.assert_close(*found, atol=1e-13, rtol=1e-8)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert found[1][1].is_contiguous()


def test_a_frozen_pass_takes_activations_that_work_in_place_and_no_other_blocks():
    model, cpu = with_statistics(TINY).train().requires_grad_(False), torch.device("cpu")
    model.stages[0][0].act1 = torch.nn.Mish(inplace=True)
    x = torch.rand(4, 1, 8, 8, requires_grad=True)
    passes = (model, frozen.FrozenPass(model))
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in passes))
    assert not frozen.FrozenPass.suits(RaNet("ra_resnet_tiny"), cpu)
    model.stages[0][0].conv1 = StdConv2d(8, 8, 3)
    assert not frozen.FrozenPass.suits(model, cpu)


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


def test_an_altered_network_is_attacked_as_it_is():
    model = RaNet(TINY)
    model.stages[0][0].conv1.register_forward_hook(lambda module, inputs, output: -output)
    assert model.copy_for_attacks() is None


@pytest.mark.parametrize("suite", ["fast", "pgd"])
@pytest.mark.slow
def test_evaluation_finds_the_same_on_each_path_and_rules_on_the_model(
    finished_run, digit_batch, suite, monkeypatch
):
    model, batch = load_model(finished_run), [values[:120] for values in digit_batch]
    folded = evaluate(model, *batch, eps=0.1, suite=suite)
    plain = evaluate(torch.nn.Sequential(model), *batch, eps=0.1, suite=suite)
    assert 20 < plain.robust.sum() < plain.clean.sum() and (folded.robust != plain.robust).sum() <= 1

    monkeypatch.setattr(RaNet, "copy_for_attacks", lambda self: RaNet(self.spec).eval())
    misled = evaluate(model, *batch, eps=1e-6, suite=suite, checks="none")
    assert torch.equal(misled.robust, plain.clean)


@pytest.mark.slow
def test_shrinking_batches_compile_once(traced, trained, digit_batch):
    plain, compiled = (evaluate(trained, *digit_batch, eps=0.15, compile=switch) for switch in (False, True))
    assert len(traced) == 1 and (plain.robust != compiled.robust).sum() <= 1
    x = digit_batch[0][:100]
    torch.testing.assert_close(Compiled(trained, batch_size=128)(x), trained(x))


@pytest.mark.slow
def test_one_process_compiles_any_number_of_networks(traced):
    for width in range(1, 11):
        Compiled(torch.nn.Linear(width, 2))(torch.rand(3, width))
    assert len(traced) == 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SAT, TRADES])
def test_training_takes_the_same_steps_on_each_path(traced, digits, kind):
    torch.manual_seed(0)
    # At TRADES's usual start of 0.001, rounding alone decides the sign of the first gradient in places.
    start, weights = RaNet(WIDE), []
    for speed in ([], [Speed(channels_last=True)], [Speed(channels_last=False, compile=True)]):
        method = kind(copy.deepcopy(start), eps=0.1, steps=2, start_std=0.05, seed=0)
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


@pytest.mark.slow
@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_checkpoint_crosses_between_compiled_and_plain(traced, digits, compiled_first):
    for epochs, fast in ((1, compiled_first), (2, not compiled_first)):
        method, callbacks = (
            FastAT(RaNet(WIDE), eps=0.1),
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


@pytest.mark.slow
def test_without_a_compiler_the_run_says_so_and_goes_on(tmp_path, cold):
    env = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = run_process(
        RA,
        "train",
        *LEARNS,
        "speed.compile=true",
        "trainer.accelerator=cpu",
        "output_dir=r",
        cwd=tmp_path,
        env=env,
    )
    (line,) = done.stderr.splitlines()
    assert "runs uncompiled" in line and "compiler" in line and (tmp_path / "r/result.json").exists()


@pytest.mark.slow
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


def test_the_manuals_table_is_the_measured_one():
    assert table.rewritten_page() == table.PAGE.read_text()


def test_the_table_has_only_the_devices_and_rows_with_results(tmp_path, monkeypatch):
    timed = {
        "ratios": {"plain": {"median": 2, "low": 1, "high": 3}},
        "sides": {"ours": {"warm_up_seconds": 9}},
    }

    def rows(**devices):
        for device, keys in devices.items():
            found = dict.fromkeys(keys, timed)
            write_json(tmp_path / f"{device}.json", {"hardware": "", "versions": {}, "comparisons": found})
        return [line for line in table.markdown().splitlines() if line.startswith("| ")]

    monkeypatch.setattr(table, "RESULTS", tmp_path)
    assert rows(cpu=["loader"], cuda=[]) == [
        "| Work | Target | CPU |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |",
    ]
    assert rows(cuda=["compile/trades"]) == [
        "| Work | Target | CPU | GPU |",
        "| TRADES training, `ra_wrn_small`, with `speed.compile` | 1.3×; GPU 3×, 1.5× tuned "
        "|  | 2.00× (1.00–3.00), after 9 s |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |  |",
    ]


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.gpu
@needs_gpu
class TestOnAGpu:
    def test_batches_are_the_cpus(self, digits):
        augment, rows = Augmentation(crop_padding=1, flip=True), torch.arange(64)
        splits = (digits.train.on(torch.device(device)) for device in ("cpu", "cuda"))
        here, there = (augment(split.take(rows), torch.Generator().manual_seed(0)) for split in splits)
        assert there.is_cuda
        torch.testing.assert_close(there.cpu(), here)

    @pytest.mark.parametrize("suite", ["fast", "pgd"])
    def test_verdicts_are_the_cpus(self, finished_run, digit_batch, suite):
        models = (load_model(finished_run).to(device) for device in ("cpu", "cuda"))
        here, there = (evaluate(model, *digit_batch, eps=0.1, suite=suite) for model in models)
        assert (here.robust != there.robust).sum() <= 3

    @pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
    def test_training_learns(self, ra, precision):
        settings = ["method.steps=2", "eps=0.1", "trainer.max_epochs=6", f"trainer.precision={precision}"]
        ra("train", *settings, "trainer.accelerator=cuda", "output_dir=r")
        assert Result.load("r/result.json").robust_accuracy > 0.6

    @pytest.mark.parametrize("kind", [MART, functools.partial(SAT, attack="apgd")])
    def test_cuda_graphs_take_the_same_steps(self, digits, kind, caplog):
        start, losses = RaNet(TINY), []
        for speed in (Speed(), Speed(compile="cuda_graphs")):
            method = kind(copy.deepcopy(start), eps=0.1, steps=2, seed=0)
            fit(method, ImageData(digits, batch_size=64), callbacks=[speed], max_epochs=1, accelerator="cuda")
            losses.append(float(method.trainer.callback_metrics["train_loss"]))
        assert losses[1] == pytest.approx(losses[0], rel=0.02)
        assert "runs uncompiled" not in caplog.text
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
