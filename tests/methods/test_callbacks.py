import copy
import errno
import resource
import signal

import pytest
import torch
from lightning import Callback
from support import TINY, fit, same_tensors, smooth_mlp

from lightning_modules import FastAT, Natural
from lightning_modules.callbacks import BestAndLast, WeightAveraging
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer
from ra_blocks import RaNet, load_model


class AtEpoch(Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == self.epoch:
            self.action(pl_module)


def epoch_of(path):
    return torch.load(path, weights_only=True)["epoch"]


def test_the_average_follows_the_published_rule(digits):
    states = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            states.append(copy.deepcopy(pl_module.model.state_dict()))

    model = RaNet(TINY)
    callbacks = [WeightAveraging(decay=0.3, warmup=0.25), Watch(), BestAndLast("c")]
    fit(Natural(model), ImageData(digits, batch_size=16), limit_train_batches=8, callbacks=callbacks)
    expected = states[0]
    for t, state in enumerate(states):
        decay = 0 if t < 2 else min(0.3, (1 + t - 2) / (10 + t - 2))
        expected = state | {
            n: decay * expected[n] + (1 - decay) * state[n] for n, _ in model.named_parameters()
        }
    torch.testing.assert_close(load_model("c/best.ckpt").state_dict(), expected)
    assert same_tensors(load_model("c/best.ckpt").state_dict(), model.state_dict())
    assert same_tensors(load_model("c/best.ckpt", weights="live").state_dict(), states[-1])


def test_the_last_checkpoint_is_the_last_even_when_the_first_was_best(digits, trained):
    ruin = AtEpoch(1, lambda module: module.model[3].weight.data.neg_())
    fit(
        Natural(trained, optimizer=Optimizer(lr=0)),
        ImageData(digits),
        max_epochs=3,
        callbacks=[ruin, BestAndLast("c")],
    )
    assert (epoch_of("c/best.ckpt"), epoch_of("c/last.ckpt")) == (0, 2)


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoints(digits):
    poison = AtEpoch(1, lambda module: module.model[1].weight.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="nan by epoch 2"):
        fit(FastAT(smooth_mlp()), ImageData(digits), max_epochs=3, callbacks=[poison, BestAndLast("c")])
    for name in ("best", "last"):
        assert load_model(f"c/{name}.ckpt", into=smooth_mlp())[1].weight.isfinite().all()


def test_a_full_disk_leaves_the_previous_checkpoint_whole(digits, tmp_path):
    """The system refuses the write halfway through, by a limit on file size."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    class FillDisk(BestAndLast):
        def save(self, trainer, name):
            try:
                if trainer.current_epoch == 1:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
                super().save(trainer, name)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(OSError, match=r"\.ckpt") as error:
        fit(Natural(smooth_mlp()), ImageData(digits), max_epochs=2, callbacks=[FillDisk("c")])
    signal.signal(signal.SIGXFSZ, handler)
    assert error.value.errno == errno.EFBIG
    assert {path.name: epoch_of(path) for path in (tmp_path / "c").iterdir()} == {
        "best.ckpt": 0,
        "last.ckpt": 0,
    }
