# Wong, Rice and Kolter's network for MNIST: two convolutions and a hidden layer.
defaults:
  - timm
  - _self_

name: wong_mnist
