kind: python
file: null
function: build  # Returns an nn.Module from pixels in [0, 1] to logits.
args: {}
