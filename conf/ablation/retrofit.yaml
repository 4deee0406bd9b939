name: retrofit
source: Our own. A pretrained network as it is, retrofitted, and with the same layers inserted at once.
variants:
  as_it_is: {retrofit: false}
  retrofitted: {retrofit: true}
  naive: {retrofit: {gradual: false}}
  retrofitted_old_stem: {retrofit: {stem: false}}
paper: [experiment=cifar10_finetune, data.train_size=12800, "seed=0,1,2"]
laptop: [experiment=digits_laptop, data.size=16, model=resnet18, "model.depths=[1,1]", "model.widths=[16,32]", model.stem_width=16, "seed=0,1,2"]
