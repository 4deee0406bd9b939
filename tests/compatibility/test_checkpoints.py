"""Each release's checkpoints come back as methods, and its stopped runs end where it would have ended."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import lightning_modules
from ra_blocks import Result, load_model

HERE = Path(__file__).parent
RELEASES = sorted(path.name for path in (HERE / "stopped").iterdir())
RUNS = [
    pytest.param(release, command, id=f"{release}-{name}")
    for release in RELEASES
    for name, command in json.loads((HERE / "stopped" / release / "commands.json").read_text()).items()
]
recorder = runpy.run_path(str(HERE / "record_stopped.py"))


def assert_final_weights(found, release, name):
    """Within another CPU's rounding."""
    wanted = torch.load(HERE / "stopped" / release / "final_weights.pt", weights_only=True)[name]
    torch.testing.assert_close(dict(found), dict(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("release", "command"), RUNS)
def test_a_stopped_run_ends_as_its_release_would_have(ra, release, command):
    name = command[-1].removeprefix("output_dir=")
    shutil.copytree(HERE / "stopped" / release / name, name)
    assert "Going on from" in ra(*command).out
    last = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)
    assert_final_weights(last["state_dict"], release, name)
    assert len(Path(name, "metrics.csv").read_text().splitlines()) == 1 + 3
    assert len(Result.load(f"{name}/result.json").robust) == 20


@pytest.mark.parametrize("name", recorder["METHODS"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_users_trainer_goes_on_from_a_checkpoint(release, name):
    path = HERE / "stopped" / release / f"{name}.ckpt"
    assert_final_weights(recorder["fit"](recorder["new_method"](name), ckpt_path=path), release, name)


@pytest.mark.parametrize("name", recorder["METHODS"])
@pytest.mark.parametrize("release", RELEASES[1:])  # The first saved no arguments.
def test_a_method_comes_back_with_its_optimiser_schedule_and_attack(release, name):
    """These are stored under the paths that their modules had then."""
    path = HERE / "stopped" / release / f"{name}.ckpt"
    method = getattr(lightning_modules, name).load_from_checkpoint(path, weights="live")
    assert method.validation_attack == recorder["new_method"](name).validation_attack
    assert_final_weights(recorder["fit"](method, ckpt_path=path), release, name)


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("0.1/run", "FastAT"),
        ("0.2/run", "FastAT"),
        ("0.2/sweep/seed=0", "FGSMPGI"),
        ("stopped/0.1/trades", "TRADES"),
        ("stopped/0.2/sat", "SAT"),
        ("stopped/0.2/fgsm_pgi", "FGSMPGI"),
    ],
)
def test_a_runs_checkpoint_loads_as_its_method(run, name):
    method = getattr(lightning_modules, name).load_from_checkpoint(HERE / run / "checkpoints/best.ckpt")
    assert (method.eps, method.norm) == (0.05, "Linf")
    images = recorder["probe"]()
    torch.testing.assert_close(method.eval()(images), load_model(HERE / run)(images))
