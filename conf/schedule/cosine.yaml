_target_: lightning_modules.methods.CosineSchedule
warmup: 0.1
start: 0.04
end: 0.0
momentum_dip: 0.0
per_epoch: false
