name: stems
source: Peng et al. 2023, Table 4.
variants:
  baseline: {}
  postponed: {stem: postponed}
  patch4_stride4: {stem: patchify, stem_kernel: 4, stem_stride: 4, stem_args: {padded: true}}
  patch4_stride3: {stem: patchify, stem_kernel: 4, stem_stride: 3, stem_args: {padded: true}}
  patch4_stride2: {stem: patchify, stem_kernel: 4, stem_stride: 2, stem_args: {padded: true}}
  patch4_stride1: {stem: patchify, stem_kernel: 4, stem_stride: 1, stem_args: {padded: true}}
  patch2_stride2: {stem: patchify, stem_kernel: 2, stem_stride: 2, stem_args: {padded: true}}
  width32: {stem_width: 32}
  width96: {stem_width: 96}
paper: [experiment=imagenet_fast_at, model=resnet50]
laptop:
  - experiment=digits_laptop
  - data.size=16
  - model=resnet50
  - model.depths=[1,1,1]
  - model.widths=[8,16,32]
  - seed=0,1,2
