defaults:
  - shared/data
  - _self_
  - data: null
  - model: saved

checkpoint: null
weights: null  # Where the checkpoint has several sets: averaged, which is the default, live, or an entry's name.
suite: fast
eps: null  # These three default to the run's.
norm: null
seed: null
budgets: []
split: test
samples: null
sampling: stratified
sampling_seed: 0
checks: quick
random_draws: null  # For a random model. The default is 20.
batch_size: 128
compile: false
save_adversarial: false
output_dir: null  # By default, the run's evaluations/.
imports: []

# For suite=pgd.
steps: null
step_size: null
restarts: null
loss: null

# For suite=torchattacks.
attack: null
attack_args: null

corruptions:  # A suite's options can stand under its name.
  root: null
  types: null

transfer:
  source: null  # The run, checkpoint or export that the attack is made on.

trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
