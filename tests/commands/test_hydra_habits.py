"""Optimisers, loggers and sweepers as Hydra's users name them, and the commands from Python."""

import csv
import logging
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from processes import RA, run_process
from support import QUICK, same_tensors, write_files
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_modules
from ra_blocks import InputError, Result, load_model

SHORT = [*QUICK, "method=natural", "trainer.max_epochs=3"]
ADAM = "_target_: torch.optim.Adam\n_partial_: true\nlr: 0.004"
HALVING = "_target_: torch.optim.lr_scheduler.StepLR\nstep_size: 1\ngamma: 0.5"


@pytest.fixture
def mine():
    plateau = (
        "_target_: torch.optim.lr_scheduler.ReduceLROnPlateau\npatience: 0\nthreshold: 9\nthreshold_mode: abs"
    )
    files = {"optimizer/adam": ADAM, "schedule/halving": HALVING, "schedule/plateau": plateau}
    write_files(Path("mine"), {f"{name}.yaml": text.encode() for name, text in files.items()})
    return ["-cd", "mine"]


def rates_in(run):
    with Path(run, "metrics.csv").open() as file:
        return [float(row["lr"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("typed", "rates"),
    [
        ("optimizer=adam", [0.004] * 3),
        ("optimizer=adam schedule=halving", [0.004, 0.002, 0.001]),
        ("optimizer=adam schedule=halving +schedule.interval=step", [0.002, 0.0005, 0.000125]),
        ("optimizer=adam schedule=step schedule.milestones=[0.4]", [0.004, 0.0004, 0.0004]),
        (
            "optimizer.name=lamb optimizer.lr=0.02 optimizer.layer_decay=0.5 ~schedule "
            "+optimizer.args.eps=1e-5",
            [0.02] * 3,
        ),
    ],
)
def test_the_rate_that_a_config_names(ra, mine, typed, rates):
    ra("train", *mine, *SHORT, *typed.split(), "output_dir=run")
    assert rates_in("run") == pytest.approx(rates)


def test_our_cosine_is_put_on_their_optimiser_when_it_is_asked_for(ra, mine):
    for typed in ("schedule=cosine", "schedule.warmup=0.2"):
        assert (
            yaml.safe_load(ra("train", *mine, "optimizer=adam", typed, "--cfg").out)["schedule"]["start"]
            == 0.04
        )


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("optimizer=adam +optimizer.momentum=0.9", "Unknown key 'optimizer.momentum'"),
        ("optimizer.name=lamp", "Did you mean 'lamb'?"),
        ("+optimizer.args.epsilon=1", "epsilon"),
        ("schedule=halving +schedule.interval=batch", "Unknown schedule.interval"),
        ("callbacks=[{_target_:lightning.pytorch.callbacks.LearningRateMonitor}]", "logger=tensorboard"),
        ("schedule=plateau +schedule.monitor=val_loss", "Unknown monitor 'val_loss'"),
        ("callbacks=[{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss}]", "Unknown monitor"),
        ("+logger._target_=torch.nn.ReLU", "no Lightning logger"),
        ("output_dir=s3://bucket/run", "not a URL"),
    ],
)
def test_what_cannot_work_is_refused_by_name(ra, mine, typed, message):
    ra("train", *mine, *SHORT, *typed.split(), fails=message)


STOPPER = """import os, signal, lightning
class Stop(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize(
    ("schedule", "step"),  # Step 2 is within an epoch, and step 3 at its end.
    [("halving", 2), ("halving", 3), ("halving +schedule.interval=step", 3), ("plateau", 2), ("plateau", 3)],
)
def test_resuming_with_their_scheduler_is_exact(mine, monkeypatch, schedule, step):
    Path("stopper.py").write_text(STOPPER)
    typed = [
        *SHORT,
        "trainer.max_epochs=4",
        "optimizer=adam",
        *f"schedule={schedule}".split(),
        "+callbacks.s._target_=stopper.Stop",
    ]
    lightning_modules.train(*typed, "output_dir=whole", config_dir="mine")
    monkeypatch.setenv("STOP_AT", str(step))
    with pytest.raises(SystemExit, match="143"):
        lightning_modules.train(*typed, "output_dir=cut", config_dir="mine")
    monkeypatch.delenv("STOP_AT")
    lightning_modules.train(*typed, "output_dir=cut", config_dir="mine")
    assert rates_in("cut") == rates_in("whole") and len(set(rates_in("whole"))) > 2
    assert same_tensors(
        *(load_model(f"{run}/checkpoints/last.ckpt").state_dict() for run in ("cut", "whole"))
    )


def test_tensorboard(ra):
    monitor = "callbacks=[{_target_:lightning.pytorch.callbacks.LearningRateMonitor}]"
    ra("train", *SHORT, "logger=tensorboard", monitor, "output_dir=run")
    events, result = EventAccumulator("run/tensorboard").Reload(), Result.load("run/result.json")
    assert [event.value for event in events.Scalars("lr")] == pytest.approx(rates_in("run"))
    assert events.Scalars("test/clean_accuracy")[0].value == pytest.approx(result.clean_accuracy)
    assert (
        len(events.Scalars("lr-SGD/pg1")) >= 3
        and "max_epochs: 3" in Path("run/tensorboard/hparams.yaml").read_text()
    )


def test_several_loggers_by_target(ra):
    text = "\n".join(
        f"{name}: {{_target_: lightning.pytorch.loggers.CSVLogger, name: {name}}}" for name in "ab"
    )
    write_files(Path("mine"), {"logger/two.yaml": text.encode()})
    ra("train", "-cd", "mine", *SHORT, "logger=two", "output_dir=run")
    assert all(
        "test/robust_accuracy" in Path(f"run/{name}/version_0/metrics.csv").read_text() for name in "ab"
    )


def test_optuna_maximises_the_validation_score(tmp_path):
    space = [
        "optimizer.lr=tag(log,interval(0.001,0.5))",
        "method.beta=interval(1,8)",
        "hydra.sweeper.n_trials=4",
    ]
    typed = [
        "-m",
        "hydra/sweeper=optuna",
        "hydra.sweeper.sampler.seed=0",
        *space,
        *QUICK,
        "method=trades",
        "method.steps=1",
    ]
    out = run_process(
        RA, "train", *typed, "data.val_size=100", "data.batch_size=8", "output_dir=s", cwd=tmp_path
    ).stdout
    rows = {
        path.parent: Result.load(path).context["training"]["best_row"]
        for path in Path("s").glob("*/result.json")
    }
    scores = {run: row["val_robust_accuracy"] for run, row in rows.items()}
    found = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    (best,) = Path("s").glob(f"method.beta={found['best_params']['method.beta']},*")
    assert len(scores) == 4 and found["best_value"] == scores[best] == max(scores.values()) > min(
        scores.values()
    )
    assert f"on validation: {best}" in out


def test_an_interval_needs_a_sweeper(ra):
    ra("train", "-m", "optimizer.lr=interval(0.1,0.2)", fails="hydra/sweeper=optuna")


def test_ra_eval_takes_a_sweep_and_several_values_and_the_report_joins_them(unsaved_figures, ra):
    ra("train", "-m", *QUICK, "method=natural", "model.se_ratio=2,4", "seed=0,1", "output_dir=s")
    next(Path("s").glob("*4,seed=1/result.json")).unlink()
    done = ra("eval", "-m", "checkpoint=s", "suite=pgd", "steps=2", "eps=0.01,0.02", "samples=4")
    assert "Left out, unfinished" in done.err and "ra report s\n" in done.out
    found = [Result.load(path) for path in Path("s").glob("*/evaluations/*.json")]
    assert sorted((r.eps, r.protocol["seed"]) for r in found) == [
        (e, s) for e in (0.01, 0.02) for s in (0, 0, 1)
    ]
    assert ra("report", "s").out.count("over 2 settings") == 3
    ra("eval", "checkpoint=s", "eps=0.01,0.02", fails="Use -m")
    ra(
        "eval",
        "-m",
        "checkpoint=s",
        "suite=pgd",
        "eps=8,0.1",
        "samples=4",
        "output_dir=out",
        fails="3 evaluation(s) ran",
    )
    assert len(list(Path("out").glob("*/result.json"))) == 3


def test_train_from_python_is_the_command(ra, capsys):
    handlers = logging.getLogger("ra_blocks").handlers[:]
    result = lightning_modules.train(*SHORT, "output_dir=python", quiet=True)
    warnings = "".join(f"warning: {result.suite}: {warning}\n" for warning in result.warnings)
    assert capsys.readouterr() == ("", warnings) and logging.getLogger("ra_blocks").handlers == handlers
    ra("train", *SHORT, "output_dir=command")
    assert same_tensors(load_model("python").state_dict(), load_model("command").state_dict())
    assert torch.equal(result.robust, Result.load("command/result.json").robust)
    assert result.validation_accuracy == result.context["training"]["best_row"]["val_clean_accuracy"]
    for overrides, message in (
        (["eps=8"], "8/255"),
        (["-m", "seed=0,1"], "call sweep"),
        ([["seed=0"]], "one string"),
    ):
        with pytest.raises(InputError, match=message):
            lightning_modules.train(*overrides)


def test_it_can_be_called_from_a_hydra_application():
    write_files(Path("app"), {"config.yaml": b"mine: 1"})
    with hydra.initialize_config_dir(str(Path("app").absolute()), version_base="1.3"):
        assert list(lightning_modules.sweep(*QUICK, "method=natural", "seed=0,1", quiet=True)) == [
            "seed=0",
            "seed=1",
        ]
        assert hydra.compose("config").mine == 1
