"""Readers that turn files into `Splits`, and the data module that turns those into batches."""

from lightning_modules.data.augmentation import Augmentation
from lightning_modules.data.cifar import read_cifar10, read_cifar100
from lightning_modules.data.digits import read_digits, read_mnist, read_svhn
from lightning_modules.data.generated import GeneratedPool
from lightning_modules.data.image_folders import read_folder, read_image_list
from lightning_modules.data.imagenet import read_imagenet, read_tiny_imagenet
from lightning_modules.data.module import ImageData, Phase
from lightning_modules.data.splits import Indexed, Split, Splits
from lightning_modules.data.transforms import BatchTransform, Mixing

__all__ = [
    "Augmentation",
    "BatchTransform",
    "GeneratedPool",
    "ImageData",
    "Indexed",
    "Mixing",
    "Phase",
    "Split",
    "Splits",
    "read_cifar10",
    "read_cifar100",
    "read_digits",
    "read_folder",
    "read_image_list",
    "read_imagenet",
    "read_mnist",
    "read_svhn",
    "read_tiny_imagenet",
]
