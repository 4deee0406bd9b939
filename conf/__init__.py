"""Hydra configs, installed as `lightning_modules.conf`."""
