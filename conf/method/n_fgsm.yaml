_target_: lightning_modules.NFGSM
noise_ratio: 2.0
step_size: null
step_ratio: 1.0
batchnorm: train
