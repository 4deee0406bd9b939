name: activations
source: Peng et al. 2023, Table 4, the residual block. The last six leave out some of a bottleneck's three activations.
variants:
  baseline: {activation: relu}
  se_r4: {activation: relu, se_ratio: 4}
  gelu: {activation: gelu}
  silu: {activation: silu}
  prelu: {activation: prelu}
  psilu: {activation: psilu}
  pssilu: {activation: pssilu}
  relu_relu_0: {activation: relu, omit_activations: [3]}
  relu_0_relu: {activation: relu, omit_activations: [2]}
  0_relu_relu: {activation: relu, omit_activations: [1]}
  0_0_relu: {activation: relu, omit_activations: [1, 2]}
  0_relu_0: {activation: relu, omit_activations: [1, 3]}
  relu_0_0: {activation: relu, omit_activations: [2, 3]}
paper: [experiment=imagenet_fast_at, model=resnet50]
laptop:
  - experiment=digits_laptop
  - data.size=16
  - model=resnet50
  - model.depths=[1,1,1]
  - model.widths=[8,16,32]
  - seed=0,1,2
