name: robust_resnet
source: The RobustResNets of Huang et al. 2023, each beside a Ra WRN of its MACs. Neither paper has this pairing.
variants: ra_at_equal_macs
paper:
  - experiment=cifar10_trades
  - model=robust_resnet_a1,robust_resnet_a2,robust_resnet_a3,robust_resnet_a4
laptop:
  - experiment=digits_laptop
  - model=robust_resnet_a1
  - model.depths=[2,2,1]
  - model.widths=[16,32,32]
  - seed=0,1,2
