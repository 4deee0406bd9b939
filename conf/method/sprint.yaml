# N-FGSM with half its noise, as the sprint has it.
defaults:
  - n_fgsm
  - _self_

noise_ratio: 1.0
