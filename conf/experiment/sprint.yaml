# @package _global_
defaults:
  - override /data: folder
  - override /model: sized
  - override /method: sprint
  - override /optimizer: muon
  - override /schedule: linear

recipe:
  source: Our own, for the most robust accuracy from little training, on any data.
  published: null
  assumed: null
  in_searches: [trainer.max_steps=250]  # So short a run ranks designs much as one eight times as long does.

data:
  batch_size: 64
  crop_padding: auto
  pad_mode: reflect
method:
  eps_warmup_epochs: 40%
  label_smoothing: 0.2
optimizer:
  weight_decay: 0.2
trainer:
  precision: auto
  max_epochs: null
