name: methods
source: Peng et al. 2023, Table 2, the rows of WRN-28-10 on CIFAR-10 without generated images.
paper: [data=cifar10, "experiment=cifar10_sat,cifar10_trades,cifar10_mart", "model=wrn28_10,ra_wrn28_10"]
laptop: [experiment=digits_laptop, "method=sat,trades,mart", ++method.steps=3, "model=wrn10_1,ra_wrn_tiny", "seed=0,1,2"]
