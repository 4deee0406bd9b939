_target_: lightning_modules.FGSMPGI
consistency: 10.0
momentum: 0.3
reset_epochs: 40
step_size: null
step_ratio: 1.0
batchnorm: batch
