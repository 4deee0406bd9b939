name: se_ratio
source: Peng et al. 2023, Table 5.
variants:
  baseline: {se_ratio: null}
  r2: {se_ratio: 2}
  r4: {se_ratio: 4}
  r8: {se_ratio: 8}
  r16: {se_ratio: 16}
  r32: {se_ratio: 32}
  r64: {se_ratio: 64}
paper: [experiment=cifar10_sat, model=wrn22_10]
laptop: [experiment=digits_laptop, model=wrn10_1, "seed=0,1,2"]
