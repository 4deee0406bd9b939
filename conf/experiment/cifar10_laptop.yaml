# @package _global_
defaults:
  - override /data: folder
  - override /method: sat
  - override /optimizer: sgd
  - override /schedule: cyclic

recipe:
  source: Our own, for a small network on a CPU. It reads {train,test}/<class>/*; data=cifar10 works too.
  published: null
  assumed: null

eps: 8/255
method:
  steps: 2
  step_ratio: 0.75
data:
  flip: true
optimizer:
  lr: 0.2
schedule:
  knots: [[0, 0], [0.25, 1], [1, 0]]
trainer:
  max_epochs: 6
