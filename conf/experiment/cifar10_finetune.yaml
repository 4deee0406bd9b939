# @package _global_
defaults:
  - override /data: folder
  - override /model: timm
  - override /method: sat
  - override /optimizer: adamw
  - override /schedule: cyclic

recipe:
  source: >-
    Our own, to fine-tune a pretrained network briefly on a CPU. At eps 8/255 and a rate of 0.001,
    resnet18.a1_in1k collapsed under one attack step and under two. It reads {train,test}/<class>/*;
    data=cifar10 works too.
  published: null
  assumed: null

eps: 4/255
method:
  steps: 2
  step_ratio: 0.75
optimizer:
  lr: 0.005
model:
  name: resnet18.a1_in1k
  pretrained: true
data:
  flip: true
  crop_padding: 0
schedule:
  knots: [[0, 0], [0.2, 1], [1, 0]]
trainer:
  max_epochs: 1
