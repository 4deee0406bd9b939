_target_: lightning_modules.Natural
