# @package _global_
defaults:
  - override /data: folder
  - override /model: ra_wrn_micro
  - override /method: sprint
  - override /optimizer: muon
  - override /schedule: linear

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
  noise_ratio: 0.5
  step_ratio: 1.15
  eps_warmup_epochs: 50%
optimizer:
  momentum: 0.8
  weight_decay: 0.25
trainer:
  precision: auto
  max_epochs: 1
