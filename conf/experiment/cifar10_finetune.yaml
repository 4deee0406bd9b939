# @package _global_
defaults:
  - override /data: folder
  - override /model: timm
  - override /method: n_fgsm
  - override /optimizer: adamw
  - override /schedule: cyclic

recipe:
  source: >-
    Our own, to fine-tune a pretrained network briefly on a CPU. It was not tuned. It reads
    {train,test}/<class>/*; data=cifar10 works too.
  published: null
  assumed: null

eps: 8/255
model:
  name: resnet18.a1_in1k
  pretrained: true
data:
  crop_padding: 0
schedule:
  knots: [[0, 0], [0.2, 1], [1, 0]]
trainer:
  max_epochs: 1
