"""Configs and plans, as `ra train` makes them from its overrides."""

from lightning_modules.jobs.compose import compose_run
from lightning_modules.jobs.config import TrainConfig
from lightning_modules.jobs.overrides import Command
from lightning_modules.jobs.sweep import plan_sweep


def config_of(*overrides, config_dir=None):
    command = Command("train", overrides, config_dir)
    return TrainConfig.of(compose_run(command), command)


def jobs_of(*overrides, config_dir=None):
    return plan_sweep(Command("train", overrides, config_dir, multirun=True)).jobs
