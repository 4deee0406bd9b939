"""Readers that turn files into `Splits`, and the data module that turns those into batches."""

from lightning_modules.data.augmentation import Augmentation
from lightning_modules.data.cifar import read_cifar10, read_cifar100
from lightning_modules.data.digits import read_digits
from lightning_modules.data.folder import read_folder
from lightning_modules.data.generated import GeneratedPool
from lightning_modules.data.image_list import read_image_list
from lightning_modules.data.imagenet import read_imagenet
from lightning_modules.data.indexed import Indexed
from lightning_modules.data.mnist_and_svhn import read_mnist, read_svhn
from lightning_modules.data.module import ImageData
from lightning_modules.data.phases import Phase
from lightning_modules.data.splits import Split, Splits
from lightning_modules.data.tiny_imagenet import read_tiny_imagenet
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
