_target_: lightning_modules.data.read_folder
root: null
train_dir: null  # For splits that are not called train, val and test. They may be relative to root.
val_dir: null
test_dir: null
classes: null  # Their names in the order of the outputs, as a list or a text file.
size: null
channels: null
bits: null  # How many bits of a 16-bit file are in use.
resize: null
interpolation: bilinear
test_share: 0.2
group: null  # A regular expression. Files in whose names it finds the same stay in one split.
flip: null  # Only for the classes of CIFAR or ImageNet. Elsewhere a mirror image may be of another class.
crop_padding: null  # An eighth of the side where images are flipped, and otherwise none.
