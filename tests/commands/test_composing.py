"""Jobs share the merging of built-in configs. Each must still get what Hydra alone would give it."""

import hydra
import pytest
from hydra.core.config_store import ConfigStore

from lightning_modules.jobs.config import composing, load_config


@pytest.mark.parametrize(
    "typed",
    [
        "method.beta=3 method=trades model=wrn28_10 model.widths=[4,8,16] eps=0.1",
        "experiment=cifar10_sat optimizer=adamw ~eval.batch_size +eval.also.half.eps=0.01 ++seed=2",
        "schedule.warmup=0.2 eval={suite:pgd} eval.suite=fast ~saving",
    ],
)
def test_a_config_is_hydras_own_whatever_was_composed_before(typed):
    choices = [word for word in typed.split() if word.partition("=")[0] in composing.GROUPS]
    load_config("train", [*choices, "data.batch_size=7", "+trainer.max_time=3"])
    found = composing._compose("train", typed.split())
    with hydra.initialize_config_module(composing.MODULE, version_base="1.3"):
        assert found == hydra.compose("train", typed.split())


def test_a_config_that_is_stored_again_is_read_again(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setitem(store.repo, "optimizer", {})
    for rate in (0.1, 0.2):
        store.store("mine", {"name": "sgd", "lr": rate}, group="optimizer")
        assert load_config("train", ["optimizer=mine"])["optimizer"]["lr"] == rate
