defaults:
  - shared/data
  - _self_
  - data: digits
  - model: ra_wrn_tiny
  - method: sat
  - optimizer: sgd
  - schedule: _usual_
  - trainer: default
  - logger: csv
  - callbacks: null
  - cluster: null
  - experiment: null
  - ablation: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

eps: 8/255
norm: Linf
seed: 0
output_dir: null  # By default, runs/ and a name made from the overrides.
init_from: null  # Start from the weights of this run, checkpoint, export or published file.
extend_from: null  # Train this finished run for longer. Only the number of epochs or steps may differ.
imports: []  # Modules to import first, such as one that registers an activation.

scale: null  # For ablation=NAME: paper, which is the default, or laptop.
variant: null  # Which of the ablation's networks to train. A sweep takes them all.

method:  # Every method takes these.
  label_smoothing: 0.0
  eps_warmup_epochs: 0  # Or a share of the run, such as 40%.
  awp_gamma: 0.0
  awp_start_epoch: 0

averaging:
  decay: null  # 0.995 switches weight averaging on.
  warmup: 0.025

speed:  # These change rounding only, and may change when a run resumes.
  channels_last: auto
  compile: false  # Or true, or cuda_graphs. Compiling takes a minute or two.

collapse:  # The guard against catastrophic overfitting in single-step training.
  drop: 0.2  # The fall in robust accuracy that counts as a collapse. null switches the guard off.
  samples: 64  # How many images each check attacks.
  recover: null  # false only marks a collapse. null is true, except in a recipe that has published figures.

validation:  # The PGD that chooses the best checkpoint.
  steps: 10
  loss: ce
  step_ratio: null

eval:  # What result.json measures.
  suite: fast
  eps: ${eps}
  norm: ${norm}
  split: test  # Or val, for runs that you will choose among.
  samples: null
  batch_size: 128
  options: null  # A suite's options, under its name, as in eval.options.pgd.steps=10
  # Further evaluations, which go into evaluations/ under their names. Each can set suite, eps, norm, samples
  # and the suite's options, as in eval.also.half.eps=4/255. eval.samples limits their images too.
  also: null

saving:  # last.ckpt is also written after each epoch.
  every_minutes: 10
  every_steps: null

# Lightning callbacks to add, as a list or by name:
#   callbacks:
#     stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val_robust_accuracy, mode: max}
callbacks: null

recipe: null  # An experiment's source, published figures and assumptions. docs/reference.md has its keys.

hydra:
  output_subdir: null
  job:
    chdir: false
  sweep:
    subdir: .
