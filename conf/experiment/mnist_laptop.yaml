# @package _global_
defaults:
  - override /data: mnist
  - override /model: wong_mnist
  - override /method: sat
  - override /optimizer: muon
  - override /schedule: linear

recipe:
  source: Our own, for the network and budget of mnist_fast_at. It takes three long steps in place of one.
  published: null
  assumed: null

eps: 0.3
data:
  batch_size: 100
method:
  steps: 3
  step_ratio: 0.7
  eps_warmup_epochs: 30%
optimizer:
  lr: 0.03
  weight_decay: 0.0
  args: {adamw_lr_scale: 0.5}
trainer:
  precision: auto
  max_epochs: 8
  check_val_every_n_epoch: 8
eval:
  samples: 1000
