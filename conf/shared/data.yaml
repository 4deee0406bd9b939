# @package data
# Every data set takes these keys. A data config's other keys go to its reader.
batch_size: 128  # The total over all devices and accumulation steps.
workers: null
drop_last: false
skip_unreadable: false  # Go on without an image file that cannot be decoded.
val_size: null
train_size: null
split_seed: 0
cifar10_1: null  # Validate on the CIFAR-10.1 in this folder.

crop_padding: 0  # auto is 0 for up to three epochs, which crops only slow down, and null for more.
pad_mode: zeros
flip: false
rotation: 0  # In degrees, either way.
resized_crop: false
color_jitter: 0.0
lighting: 0.0
rand_augment: null  # RandAugment's magnitude, from 0 to 30. 9 is usual.
idbh: null  # weak or strong. It takes the place of the padded crop.
mixup: 0.0  # MixUp's alpha.
cutmix: 0.0  # CutMix's alpha. 1 is usual.
transforms: null  # Your own or torchvision's, each with a _target_, as a list or by name.
phases: []
short_side: null  # Shrink each image's short side to this before its resized crop. A phase sets its own.
cache: null  # Keep the shrunk files in this folder.

generated: null  # .npz files: a file, folder or pattern, or a list of them.
generated_share: 0.7
