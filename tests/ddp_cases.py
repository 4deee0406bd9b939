"""Training cases that run the same on one process and on two."""

import copy
import itertools
import os

import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from support import METHODS, MULTI_STEP, TINY, fit, smooth_mlp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_modules import SAT, TRADES, FastAT
from lightning_modules.callbacks import WeightAveraging
from lightning_modules.data import ImageData, read_digits
from lightning_modules.runtime.processes import spawn
from ra_blocks import RaNet, evaluate
from ra_blocks.attacks import FGSM

CASES = [(method, True, True) for method in METHODS]
CASES += [(SAT, False, False), (TRADES, True, False), (FastAT, False, True)]
"""A method, and whether it has AWP and averaging."""


def train(method, awp, averaging, *, batchnorm, **trainer):
    """Returns the live and the scored weights, the validation scores, and the training noise."""
    torch.manual_seed(0)
    options = {"steps": 2} if method in MULTI_STEP else {}
    module = method(RaNet(TINY) if batchnorm else smooth_mlp(), eps=0.1, awp_gamma=0.02 * awp, **options)
    if not batchnorm:
        module.adversary = lambda eps: FGSM(eps, norm="L2")
    noise, perturb = [], module.perturb
    module.perturb = lambda *given: noise.append(given[-1].initial_seed()) or perturb(*given)
    data = ImageData(read_digits(), batch_size=16, train_size=48, val_size=11)
    weights, first = {}, next(module.model.parameters()).requires_grad_(False)
    watching = LambdaCallback(
        on_train_batch_end=lambda *_: first.requires_grad_(True),  # DDP knows nothing of it.
        on_train_end=lambda *_: weights.update(live=copy.deepcopy(module.model.state_dict())),
    )
    listed = [watching, *[WeightAveraging(0.5)] * averaging]
    done = fit(module, data, callbacks=listed, enable_checkpointing=False, **trainer)
    weights["scored"] = module.scored_model.state_dict()
    return weights, {name: value.item() for name, value in done.callback_metrics.items()}, noise


def evaluations(**options):
    test, model = read_digits().test, smooth_mlp()
    labels = model(test[torch.arange(11)]).argmax(1)
    requests = [
        ("pgd", 11, 0.01),
        ("pgd", 1, 0.01),
        ("fast", 11, 0.01),
        ("nares", 11, 0.01),
        ("autoattack", 3, 0.3),
    ]
    return [
        evaluate(model, test[torch.arange(count)], labels[:count], eps=eps, suite=suite, **options).to_dict()
        for suite, count, eps in requests
    ]


def on_each_process():
    found = {"reductions": []}

    def counting_hook(state, bucket):
        found["reductions"][-1] += 1
        return allreduce_hook(state, bucket)

    for index, batchnorm in itertools.product(range(len(CASES)), [False, True]):
        found["reductions"].append(0)
        strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
        # Lightning registers such a hook on GPUs only.
        strategy._register_ddp_hooks = lambda s=strategy: s.model.register_comm_hook(None, counting_hook)
        found[index, batchnorm] = train(*CASES[index], batchnorm=batchnorm, devices=2, strategy=strategy)
    found["evaluations"] = evaluations(distributed=True)
    torch.save(found, f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    spawn(on_each_process, 2)
