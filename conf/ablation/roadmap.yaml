name: roadmap
source: Peng et al. 2023, Table 1, and the Ra network at the baseline's MACs, which the paper does not try.
variants: roadmap
paper: [experiment=imagenet_fast_at, model=resnet50, "seed=0,1,2"]
laptop: [experiment=digits_laptop, model=wrn10_1, "seed=0,1,2"]
