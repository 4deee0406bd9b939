name: networks
source: Peng et al. 2023, Table 8, without SqueezeNet and ShuffleNet, which timm lacks.
paper:
  - experiment=imagenet_fast_at
  - model=timm
  - >-
    model.name=ra_resnet50,ra_resnet101,ra_wrn101_2,mobilenetv2_100,efficientnet_b0,densenet121,resnet18,
    regnetx_032,regnety_032,efficientnetv2_s,resnext50_32x4d,resnet50,swin_tiny_patch4_window7_224,convnext_tiny,
    densenet161,efficientnet_b5,regnety_080_tv,regnetx_080,resnet101,resnet152,wide_resnet50_2,wide_resnet101_2
laptop:
  - experiment=digits_laptop
  - data.size=32
  - model=timm
  - model.name=ra_resnet_tiny,mobilenetv2_035,regnetx_002
  - seed=0,1,2
