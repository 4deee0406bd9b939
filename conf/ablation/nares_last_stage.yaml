name: nares_last_stage
source: NARes (Zheng et al.), Figure 20a.
paper:
  - experiment=tiny_imagenet_nares
  - model=nares
  - &vectors >-
    model.vector=[7,12,7,12,4,8],[7,12,7,12,4,10],[7,12,7,12,4,12],[7,12,7,12,4,14],[7,12,7,12,4,16],
    [7,12,7,12,5,8],[7,12,7,12,5,10],[7,12,7,12,5,12],[7,12,7,12,5,14],[7,12,7,12,5,16],
    [7,12,7,12,7,8],[7,12,7,12,7,10],[7,12,7,12,7,12],[7,12,7,12,7,14],[7,12,7,12,7,16],
    [7,12,7,12,9,8],[7,12,7,12,9,10],[7,12,7,12,9,12],[7,12,7,12,9,14],[7,12,7,12,9,16],
    [7,12,7,12,11,8],[7,12,7,12,11,10],[7,12,7,12,11,12],[7,12,7,12,11,14],[7,12,7,12,11,16]
laptop:
  - experiment=digits_laptop
  - model=nares
  - model.base_width=1
  - trainer.max_epochs=3
  - eval.suite=pgd  # On networks this deep, fast would take many times as long as the training.
  - *vectors
