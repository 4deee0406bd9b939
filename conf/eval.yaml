defaults:
  - shared/data
  - _self_
  - data: null
  - model: saved

checkpoint: null  # A run, a sweep, a checkpoint, an export or a weights file.
weights: null  # Which of a checkpoint's sets of weights: averaged (the default), live, or an entry's name.
suite: fast
eps: null  # eps, norm and seed default to those of the run.
norm: null
seed: null
budgets: []  # Further values of eps, which are read from each image's smallest perturbation.
target: null  # The class to drive the images to, by number or name; or a list or .npy file with one for each.
mask: null  # A picture that is white where the attack may change the images, or a .npy file.
split: test
samples: null
sampling: stratified
sampling_seed: 0
checks: quick  # The probes for false robustness: quick, full or none.
random_draws: null  # How many calls score each image of a random model. The default is 20.
batch_size: 128
compile: false
save_adversarial: false  # true for tensors, or png for 8-bit files as well.
output_dir: null  # By default, the run's evaluations/.
imports: []

# For suite=curve: the largest perturbation to look for. The default is four times eps.
limit: null

# For suite=pgd.
steps: null
step_size: null
restarts: null
loss: null

# For suite=torchattacks.
attack: null
attack_args: null

corruptions:  # Any suite's options can be set under its name.
  root: null
  types: null

transfer:
  source: null  # The run, checkpoint or export that the attack is made on.

trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
