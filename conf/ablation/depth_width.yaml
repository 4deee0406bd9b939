name: depth_width
source: Peng et al. 2023, Figure 2a. Their networks were not published; ours are drawn from a fixed seed.
variants: wd_ratios
count: 48
paper: [experiment=imagenet_fast_at, model=resnet50]
laptop: [experiment=digits_laptop, model=wrn10_1, ablation.count=10]
