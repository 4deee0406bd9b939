name: nares_split
source: NARes (Zheng et al.), Figure 22. Their 32 networks were not published; ours are those nearest to 10G MACs.
paper:
  - experiment=cifar10_nares,cifar10_nares_split
  - model=nares
  - &vectors >-
    model.vector=[4,8,5,16,5,12],[4,8,7,12,5,14],[4,10,5,12,11,10],[4,10,11,8,11,10],
    [4,12,9,10,4,14],[4,12,11,8,5,14],[4,14,5,12,4,14],[4,14,5,14,5,10],
    [4,14,7,12,7,8],[4,14,9,10,4,12],[5,8,4,16,9,10],[5,10,4,14,5,14],
    [5,10,5,14,4,14],[5,12,4,10,11,10],[5,12,5,16,4,8],[5,12,11,10,4,10],
    [5,14,4,14,5,10],[5,14,5,8,5,14],[5,14,7,10,4,12],[5,16,4,10,9,8],
    [7,8,4,14,7,12],[7,8,7,12,4,14],[7,10,4,12,5,14],[7,10,4,14,4,14],
    [7,12,4,14,7,8],[7,12,5,10,11,8],[9,8,4,10,5,16],[9,10,4,16,5,8],
    [11,8,5,10,7,12],[11,8,7,12,5,10],[11,10,5,12,4,10],[11,10,11,8,4,10]
laptop:
  - experiment=digits_laptop
  - data.val_size=0.04,0.2
  - model=nares
  - model.base_width=1
  - trainer.max_epochs=3
  - eval.suite=pgd  # On networks this deep, fast would take many times as long as the training.
  - *vectors
