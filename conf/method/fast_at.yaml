_target_: lightning_modules.FastAT
step_size: null
step_ratio: 1.25
batchnorm: train
