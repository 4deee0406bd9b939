# @package _global_
defaults:
  - override /data: folder
  - override /model: ra_wrn_micro
  - override /method: n_fgsm
  - override /optimizer: muon
  - override /schedule: cyclic

recipe:
  source: Our own, for the fewest passes. It reads {train,test}/<class>/*; data=cifar10 works too.
  published: null
  assumed: null

eps: 8/255
data:
  batch_size: 64
  crop_padding: 0
  flip: true
method:
  noise_ratio: 1.0
  step_ratio: 1.0
  eps_warmup_epochs: 0.4
optimizer:
  lr: 0.04
  args:
    adamw_lr_scale: 0.25
schedule:
  knots: [[0, 0.05], [0.1, 1], [1, 0]]
  momentum_dip: 0.0
trainer:
  precision: auto
  max_epochs: 1
