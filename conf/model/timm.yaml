kind: timm
name: null
pretrained: null  # true loads timm's weights. null is false in `ra train`, and true in `ra eval` without a checkpoint.
mean: null
std: null
args: {}  # For timm.create_model, as in +model.args.drop_path_rate=0.1
# true applies the design principles. Set options as in model.retrofit.stem=false. null is true where trained
# weights get images that are too small for their strides, and otherwise false.
retrofit: null
