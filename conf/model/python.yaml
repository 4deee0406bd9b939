kind: python
file: null
function: build  # Returns an nn.Module from pixels in [0, 1] to logits.
args: {}
retrofit: null  # true applies the design principles. Set options as in model.retrofit.stem=false.
