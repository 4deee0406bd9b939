# @package _global_
defaults:
  - override /data: imagenet
  - override /method: fast_at
  - override /optimizer: sgd
  - override /schedule: cyclic

recipe:
  source: >-
    Peng et al. 2023, Tables 1, 4 and 8, with the three phases of Wong et al. 2020.
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50: {clean: 56.05, pgd10_eps2: 42.81, pgd10: 30.59, pgd10_eps8: 12.62}
    resnet101: {clean: 58.04, pgd10_eps2: 45.72, pgd10: 33.90, pgd10_eps8: 15.93}
    ra_resnet50: {clean: 62.02, pgd10_eps2: 51.47, pgd10: 39.65, pgd10_eps8: 18.97}
    ra_resnet101: {clean: 64.40, pgd10_eps2: 53.97, pgd10: 42.06, pgd10_eps8: 20.98}
    wrn101_2: {clean: 61.63, pgd10_eps2: 49.10, pgd10: 36.23, pgd10_eps8: 16.14}
    ra_wrn101_2: {clean: 66.08, pgd10_eps2: 55.52, pgd10: 43.81, pgd10_eps8: 22.50}
    resnet18: {clean: 46.59, pgd10_eps2: 35.05, pgd10: 24.64, pgd10_eps8: 9.95}
    resnet152: {clean: 61.55, pgd10_eps2: 48.50, pgd10: 35.85, pgd10_eps8: 15.87}
    wrn50_2: {clean: 60.66, pgd10_eps2: 46.99, pgd10: 34.10, pgd10_eps8: 15.37}
    wide_resnet50_2: {clean: 60.66, pgd10_eps2: 46.99, pgd10: 34.10, pgd10_eps8: 15.37}
    wide_resnet101_2: {clean: 61.63, pgd10_eps2: 49.10, pgd10: 36.23, pgd10_eps8: 16.14}
    mobilenetv2_100: {clean: 41.60, pgd10_eps2: 31.23, pgd10: 21.89, pgd10_eps8: 8.94}
    efficientnet_b0: {clean: 48.78, pgd10_eps2: 37.74, pgd10: 26.90, pgd10_eps8: 10.92}
    efficientnet_b5: {clean: 55.90, pgd10_eps2: 44.80, pgd10: 33.26, pgd10_eps8: 14.53}
    efficientnetv2_s: {clean: 57.64, pgd10_eps2: 45.89, pgd10: 33.48, pgd10_eps8: 14.03}
    densenet121: {clean: 52.29, pgd10_eps2: 40.06, pgd10: 28.72, pgd10_eps8: 12.23}
    densenet161: {clean: 59.80, pgd10_eps2: 47.60, pgd10: 35.35, pgd10_eps8: 15.77}
    regnetx_032: {clean: 57.26, pgd10_eps2: 45.74, pgd10: 33.85, pgd10_eps8: 15.37}
    regnety_032: {clean: 59.15, pgd10_eps2: 47.09, pgd10: 34.82, pgd10_eps8: 15.51}
    regnetx_080: {clean: 60.26, pgd10_eps2: 48.98, pgd10: 36.89, pgd10_eps8: 17.22}
    regnety_080_tv: {clean: 63.61, pgd10_eps2: 52.26, pgd10: 40.15, pgd10_eps8: 19.21}
    resnext50_32x4d: {clean: 57.33, pgd10_eps2: 45.46, pgd10: 33.08, pgd10_eps8: 14.45}
    swin_tiny_patch4_window7_224: {clean: 38.83, pgd10_eps2: 28.08, pgd10: 18.49, pgd10_eps8: 6.20}
    convnext_tiny: {clean: 21.35, pgd10_eps2: 15.39, pgd10: 10.51, pgd10_eps8: 4.07}
  published_variants:
    resnet50:
      roadmap:  # Table 1
        baseline: {clean: 56.05, pgd10_eps2: 42.81, pgd10: 30.59, pgd10_eps8: 12.62}
        depth_and_width: {clean: 57.85, pgd10_eps2: 45.90, pgd10: 33.87, pgd10_eps8: 15.27}
        stem: {clean: 58.00, pgd10_eps2: 46.59, pgd10: 34.90, pgd10_eps8: 15.85}
        squeeze_excite: {clean: 60.22, pgd10_eps2: 48.95, pgd10: 36.43, pgd10_eps8: 16.43}
        released_block: {clean: 62.02, pgd10_eps2: 51.47, pgd10: 39.65, pgd10_eps8: 18.97}
      stems:  # Table 4
        baseline: {clean: 56.05, pgd10_eps2: 42.81, pgd10: 30.59, pgd10_eps8: 12.62}
        postponed: {clean: 57.08, pgd10_eps2: 45.19, pgd10: 33.08, pgd10_eps8: 14.50}
        patch4_stride4: {clean: 55.40, pgd10_eps2: 43.45, pgd10: 31.68, pgd10_eps8: 13.80}
        patch4_stride3: {clean: 55.75, pgd10_eps2: 44.54, pgd10: 32.41, pgd10_eps8: 13.74}
        patch4_stride2: {clean: 56.58, pgd10_eps2: 44.60, pgd10: 32.83, pgd10_eps8: 14.03}
        patch4_stride1: {clean: 56.72, pgd10_eps2: 45.06, pgd10: 33.20, pgd10_eps8: 14.45}
        patch2_stride2: {clean: 56.38, pgd10_eps2: 44.21, pgd10: 31.91, pgd10_eps8: 13.48}
        width32: {clean: 55.89, pgd10_eps2: 41.64, pgd10: 29.73, pgd10_eps8: 13.25}
        width96: {clean: 57.29, pgd10_eps2: 44.55, pgd10: 32.06, pgd10_eps8: 13.74}
      activations:  # Table 4
        baseline: {clean: 56.05, pgd10_eps2: 42.81, pgd10: 30.59, pgd10_eps8: 12.62}
        se_r4: {clean: 57.83, pgd10_eps2: 45.09, pgd10: 32.64, pgd10_eps8: 14.01}
        gelu: {clean: 57.48, pgd10_eps2: 45.05, pgd10: 33.12, pgd10_eps8: 14.80}
        silu: {clean: 58.19, pgd10_eps2: 46.21, pgd10: 34.07, pgd10_eps8: 14.68}
        prelu: {clean: 55.81, pgd10_eps2: 42.52, pgd10: 30.38, pgd10_eps8: 12.76}
        psilu: {clean: 56.38, pgd10_eps2: 44.90, pgd10: 33.76, pgd10_eps8: 15.40}
        pssilu: {clean: 57.43, pgd10_eps2: 44.44, pgd10: 32.22, pgd10_eps8: 13.71}
        relu_relu_0: {clean: 51.54, pgd10_eps2: 38.69, pgd10: 27.05, pgd10_eps8: 10.94}
        relu_0_relu: {clean: 53.91, pgd10_eps2: 41.22, pgd10: 29.62, pgd10_eps8: 12.30}
        0_relu_relu: {clean: 54.81, pgd10_eps2: 42.10, pgd10: 30.34, pgd10_eps8: 12.86}
        0_0_relu: {clean: 51.03, pgd10_eps2: 39.12, pgd10: 28.15, pgd10_eps8: 12.09}
        0_relu_0: {clean: 47.18, pgd10_eps2: 34.85, pgd10: 24.12, pgd10_eps8: 9.51}
        relu_0_0: {clean: 44.21, pgd10_eps2: 32.34, pgd10: 22.24, pgd10_eps8: 8.77}
  eps: 4/255
  peaks: {ra_wrn101_2: 0.625}  # Its learning rate peaks at 0.25, and then follows the usual schedule.
  in_searches: [eval.suite=fast, eval.samples=5000, eval.options=null, eval.also=null]
  assumed: >-
    The authors train in float16, and we in bfloat16 where the device has it. They shrink images into a stored
    copy, as data.cache does. We keep attacked images in [0, 1] where the paper's code does not, and
    choose the checkpoint on held-out training images. Their code decays the parameters of PSiLU and PSSiLU,
    and we spare them as it does PReLU's. Table 8's other networks are torchvision's, and ours are timm's.

eps: 4/255
data:
  size: 288  # The last phase, and evaluation.
  batch_size: 128
  resize: false
  color_jitter: 0.0
  lighting: 0.0
  phases:
    - {until: 0.4, short_side: 160, size: 128, batch_size: 512, interpolation: bicubic}
    - {until: 0.8, short_side: 352, size: 224, batch_size: 224, interpolation: bicubic}
optimizer:
  lr: 0.4
  weight_decay: 1.0e-4
  decay_on: weights
schedule:
  knots:  # Epochs 0, 1, 6, 12 and 15.
    - [0, 0]
    - [0.066667, "${oc.select:recipe.peaks.${oc.select:model.name,none},1}"]
    - [0.4, 0.1]
    - [0.8, 0.01]
    - [1, 0.001]
  momentum_dip: 0.0
trainer:
  precision: auto
  max_epochs: 15
eval:
  suite: pgd
  options:
    pgd: {steps: 10, step_size: 1/255}
  also:
    pgd10_eps2: {suite: pgd, eps: 2/255}
    pgd10_eps8: {suite: pgd, eps: 8/255, step_size: 2/255}
