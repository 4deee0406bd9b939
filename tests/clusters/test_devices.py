"""The paths of a GPU, as far as a CPU can take them."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from host_waits import counting_waits
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from support import QUICK, TINY, Then, fit, linear_model
from torch import nn

from lightning_modules import MART, SAT, TRADES, FastAT
from lightning_modules.callbacks import BestAndLast, Speed
from lightning_modules.callbacks.resumable import Resumable
from lightning_modules.data import ImageData
from lightning_modules.jobs.config import TrainerConfig
from lightning_modules.runtime.processes import Placement, _check_reachable, allotted_cores, place
from ra_blocks import InputError, RaNet, evaluate
from ra_blocks.attacks import PGD, Fast
from ra_blocks.attacks.objectives import cross_entropy, input_gradient
from ra_blocks.core.errors import DivergenceError
from ra_blocks.core.guard import untouched
from ra_blocks.evaluation.chunks import even_chunk_size
from ra_blocks.evaluation.evaluator import attack_precision, full_precision


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr("ra_blocks.core.devices.HOST_DEVICES", ())


@pytest.fixture(scope="module")
def relu_network(digits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU())
    model.append(nn.Linear(24, 10))
    optimizer, images = torch.optim.Adam(model.parameters(), 0.01), digits.train[:]
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(images + 0.15 * torch.randn_like(images)), digits.train.labels).backward()
        optimizer.step()
    return model.eval()


def test_the_counter_sees_each_kind_of_wait():
    with counting_waits(model := linear_model(4, 2)) as counter:
        scores = model(torch.ones(3, 4))[:, 0]
        scores.sum().item(), scores[scores > 0], scores.cpu().sum().item(), torch.ones(2).tolist()
    assert counter.waits == 3


@pytest.mark.parametrize("suite", ["fast", "pgd"])
def test_at_most_two_waits_for_each_call(relu_network, digit_batch, as_on_a_gpu, suite):
    as_on_a_gpu()
    calls = []
    with (
        relu_network.register_forward_pre_hook(lambda *_: calls.append(1)),
        counting_waits(relu_network) as counter,
    ):
        evaluate(relu_network, *digit_batch, eps=0.1, suite=suite)
    assert 0 < counter.waits <= 2 * len(calls)


@pytest.mark.parametrize(
    ("norm", "eps", "before"),
    [("Linf", 0.1, lambda x: x), ("L2", 0.5, lambda x: x), ("Linf", 0.1, torch.round)],
)
def test_running_ahead_saves_calls_and_changes_no_verdict(
    relu_network, digit_batch, as_on_a_gpu, norm, eps, before
):
    exact = copy.deepcopy(relu_network).double()  # So that a batch's size does not change the rounding.
    model = Then(exact, torch.Tensor.float, lambda x: before(x).double())
    images, labels, calls = digit_batch[0][:100], digit_batch[1][:100], []
    model.register_forward_pre_hook(lambda *_: calls.append(1))

    def attack():
        calls.clear()
        found = Fast(eps, norm=norm)(model, images, labels, generator=torch.Generator().manual_seed(0))
        return model(found).argmax(1) == labels, len(calls)

    in_turn, many = attack()
    as_on_a_gpu()
    ahead, few = attack()
    assert torch.equal(ahead, in_turn) and 0 < ahead.sum() < 90 and few < many


@pytest.mark.parametrize("kind", [SAT, TRADES, MART, FastAT])
def test_a_training_step_makes_the_host_wait_for_nothing(digits, as_on_a_gpu, kind):
    as_on_a_gpu()
    method, counts = kind(RaNet(TINY), eps=0.1, **({} if kind is FastAT else {"steps": 2})), []

    class Watch(Callback):
        def on_train_batch_start(self, *_):
            counts.append(counter.waits)

    saving = BestAndLast("saved")
    with counting_waits(method) as counter:
        callbacks = [Watch(), saving, Resumable(saving)]
        fit(
            method,
            ImageData(digits, batch_size=8),
            callbacks=callbacks,
            limit_train_batches=5,
            limit_val_batches=0,
        )
    assert counts[0] < counts[1] == counts[-1]  # The first step of 32 checks its loss.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attack", [{"loss": "kl", "start": "gaussian"}, {"loss": "ce", "start": "clean"}])
def test_confident_images_move_as_far_in_16_bits(relu_network, digit_batch, dtype, attack):
    model, (images, labels) = Then(relu_network, lambda logits: 3 * logits).eval(), digit_batch

    def distances():
        found = PGD(0.1, steps=10, **attack)(
            model, images, labels, generator=torch.Generator().manual_seed(0)
        )
        return (found - images).abs().flatten(1).mean(1)

    exact, is_confident = distances(), model(images).softmax(1).amax(1) > 1 - 1e-6
    with torch.autocast("cpu", dtype):
        rounded = distances()
    assert is_confident.sum() > 100 and rounded.min() > 0.03
    assert abs(rounded[is_confident].mean() / exact[is_confident].mean() - 1) < 0.03


def test_a_float16_gradient_has_its_true_size(digit_batch):
    model, images = (
        Then(linear_model(64, 10), lambda z: z + 25 * (torch.arange(10) == 0)).eval(),
        digit_batch[0],
    )
    arguments = (model, images, cross_entropy, torch.zeros(len(images), dtype=torch.long))
    exact = input_gradient(*arguments)[2]
    with torch.autocast("cpu", torch.float16):
        rounded = input_gradient(*arguments)[2]
    assert 0 < exact.abs().max() < 1e-9  # float16 ends at 6e-8.
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.01 * float(exact.abs().max()))


class Overflowing(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls, self.made = calls, 0

    def forward(self, x):
        self.made += self.training and x.requires_grad and torch.is_grad_enabled()
        return x * 1e6 if self.training and self.made in self.calls else x


@pytest.mark.parametrize("calls", [{5, 6}, range(5, 10**6)])
def test_training_in_float16_gets_past_an_overflow_and_not_past_divergence(digits, calls):
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 16), Overflowing(calls), nn.BatchNorm1d(16), nn.Linear(16, 10)
    )
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    method, options = FastAT(model, eps=0.05), {"plugins": [plugin], "callbacks": [BestAndLast("saved")]}
    if len(calls) > 2:
        with pytest.raises(DivergenceError):
            fit(method, ImageData(digits, batch_size=32), **options)
        return
    logged = fit(method, ImageData(digits, batch_size=32), **options).callback_metrics
    assert plugin.scaler.get_scale() < 256 and logged["train_loss"].isfinite()
    assert logged["val_clean_accuracy"] > 0.7


def test_attacks_keep_tensorfloat_and_verdicts_do_not(monkeypatch):
    monkeypatch.setattr(cudnn := torch.backends.cudnn, "benchmark", True)
    with full_precision(torch.device("cuda")):
        assert not (cudnn.allow_tf32 or cudnn.benchmark)
        with cudnn.flags(enabled=False):
            assert not cudnn.enabled
        with attack_precision():
            assert cudnn.allow_tf32
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32 and cudnn.benchmark


def test_synchronised_norms_are_local_under_attack():
    with untouched(norm := nn.SyncBatchNorm(3), "train"):
        assert torch.distributed.get_world_size(norm.process_group) < 2
    assert norm.process_group is None


def test_cuda_graphs_refuse_accumulation():
    with pytest.raises(InputError, match=r"speed\.compile=true"):
        Speed(compile="cuda_graphs").check(SAT(RaNet(TINY)), torch.device("cuda"), accumulate=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPUs cannot be used")
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_allotted_gpus_that_cannot_be_used_are_an_error(ra, monkeypatch, variable):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(variable, "0,1,2,3")
    ra("train", *QUICK, "trainer.devices=4", fails="set trainer.accelerator=cpu")
    ra("train", *QUICK, "method.steps=1", "trainer.accelerator=cpu")


@pytest.fixture
def slurm_step(monkeypatch):
    def enter(gpus, **variables):
        step = {"JOB_ID": 1, "NODELIST": "localhost", "STEP_GPUS": "0"} | variables
        monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in step.items()})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    return enter


def test_tasks_that_see_one_gpu_each_take_that_one(slurm_step):
    slurm_step(1, STEP_NUM_TASKS=4, STEP_NUM_NODES=1, PROCID=3, LOCALID=3, NODEID=0)
    placement = place("auto", 1, 1)
    assert (placement.rank, placement.world_size, placement.device) == (3, 4, torch.device("cuda", 0))


def test_allotted_gpus_that_stay_idle_are_named(slurm_step):
    slurm_step(8, CPUS_ON_NODE=64, CPUS_PER_TASK=1)
    assert "trainer.devices=auto" in place("auto", 1, 1).warnings[0] and not place("auto", "auto", 1).warnings
    assert allotted_cores() == 1


def test_a_mac_takes_its_gpu(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [place("auto", devices, 1).accelerator for devices in (1, 2)] == ["mps", "cpu"]


@pytest.mark.parametrize(
    ("capability", "begun", "expected"),
    [
        (8, None, "bf16-mixed"),
        (7, None, "32-true"),
        (9, "32-true", "32-true"),
        (9, "16-mixed", "16-mixed"),
        (7, "bf16-mixed", "32-true"),
    ],
)
def test_auto_precision(monkeypatch, capability, begun, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    config = TrainerConfig(max_epochs=1, precision="auto")
    assert config.precision_on(Placement("cuda", 1, 1, None), begun) == expected


@pytest.mark.parametrize(("images", "processes"), [(10_000, 8), (1000, 8), (513, 2), (5000, 3)])
def test_processes_get_even_shares(images, processes):
    chunks = torch.arange(images).split(size := even_chunk_size(images, 512, processes))
    shares = [sum(map(len, chunks[rank::processes])) for rank in range(processes)]
    assert size <= 512 and max(shares) - min(shares) <= len(chunks)


def test_a_machine_that_others_could_not_reach_is_refused_before_it_connects(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    _check_reachable()
    monkeypatch.setenv("MASTER_ADDR", "192.0.2.1")  # It is only parsed.
    with pytest.raises(InputError, match="set GLOO_SOCKET_IFNAME"):
        _check_reachable()
