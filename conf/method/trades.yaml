_target_: lightning_modules.TRADES
beta: 6.0
steps: 10
step_size: null
step_ratio: null
start: gaussian
start_std: 0.001
batchnorm: eval
