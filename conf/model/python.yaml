kind: python
file: null
function: build  # Returns an nn.Module from pixels in [0, 1] to logits.
args: {}
retrofit: null  # True applies the design principles to it. Options go under it, as in model.retrofit.stem=false.
