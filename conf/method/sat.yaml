_target_: lightning_modules.SAT
attack: pgd  # Or apgd, or torchattacks.NAME with attack_args.
attack_args: null
steps: 10
step_size: null
step_ratio: null
start: uniform
start_std: 0.001
batchnorm: train
