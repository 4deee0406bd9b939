# @package _global_
defaults:
  - override /data: imagenet
  - override /method: fast_at
  - override /schedule: cyclic

recipe:
  source: >-
    Peng et al. 2023, Tables 1 and 8, with the three phases of Wong et al. 2020.
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50: {clean: 56.05, pgd10: 30.59}
    ra_resnet50: {clean: 62.02, pgd10: 39.65}
    resnet101: {clean: 58.04, pgd10: 33.90}
    ra_resnet101: {clean: 64.40, pgd10: 42.06}
    wrn101_2: {clean: 61.63, pgd10: 36.23}
    ra_wrn101_2: {clean: 66.08, pgd10: 43.81}
  assumed: >-
    Ra WRN-101-2 needs optimizer.lr=0.25. The authors train in mixed precision, which on a GPU is
    trainer.precision=16-mixed. We shrink images as they are read, not in a stored copy, keep attacked
    images in [0, 1] where the paper's code does not, and choose the checkpoint on held-out training images.

eps: 4/255
data:
  size: 288  # The last phase, and evaluation.
  batch_size: 128
  resize: false
  color_jitter: 0.0
  lighting: 0.0
  phases:
    - {until: 0.4, short_side: 160, size: 128, batch_size: 512}
    - {until: 0.8, short_side: 352, size: 224, batch_size: 224}
optimizer:
  lr: 0.4
  weight_decay: 1.0e-4
  decay_on: all_but_norms
schedule:
  knots: [[0, 0], [0.066667, 1], [0.4, 0.1], [0.8, 0.01], [1, 0.001]]  # Epochs 0, 1, 6, 12 and 15.
  momentum_dip: 0.0
trainer:
  max_epochs: 15
eval:
  samples: 5000
