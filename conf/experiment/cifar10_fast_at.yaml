# @package _global_
defaults:
  - override /data: cifar10
  - override /method: fast_at
  - override /optimizer: sgd
  - override /schedule: cyclic

recipe:
  source: >-
    Wong et al. 2020 (locuslab/fast_adversarial).
  published:  # Per cent. These are the authors' figures, not ours.
    preact_resnet18_wong: {clean: 83.34, autoattack: 43.21}  # The released model, on RobustBench.
  eps: 8/255
  in_searches: [eval.suite=fast]
  assumed: >-
    The released model probably had 30 epochs, where the authors' script has 15; we take 30. They train in
    float16, and we in bfloat16 where the device has it. We hold out 1,000 training images, and
    guard against collapse on those.

eps: 8/255
optimizer:
  lr: 0.2
  weight_decay: 5.0e-4
  decay_on: all
trainer:
  precision: auto
  max_epochs: 30
eval:
  suite: autoattack
