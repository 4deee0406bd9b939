"""Networks in the style that people write by hand, for tests that must not know our own layers."""

import torch
import torch.nn.functional as F
from torch import nn


class PreActBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False))

    def forward(self, x):
        out = F.relu(self.bn1(x))
        skip = self.shortcut(out) if hasattr(self, "shortcut") else x
        out = self.conv2(F.relu(self.bn2(self.conv1(out)), inplace=True))
        out += skip
        return out


class BareSumBlock(nn.Module):
    """Its shortcut has no attribute that a stride could go into."""

    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.LeakyReLU(0.2))

    def forward(self, x):
        return x + self.body(x)


class PreActResNet(nn.Module):
    def __init__(self, pool=False, first=None, channels=3):
        super().__init__()
        self.conv = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.pool = nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()
        self.blocks = nn.Sequential(first or PreActBlock(16, 16), PreActBlock(16, 16), PreActBlock(16, 32, 2))
        self.bn, self.linear = nn.BatchNorm2d(32), nn.Linear(32, 10)

    def features(self, x):
        return self.bn(self.blocks(self.pool(self.conv(x)))).relu()

    def forward(self, x):
        return self.linear(F.dropout(self.features(x).mean((2, 3)), 0.1, self.training))


def with_statistics(model, size=32, channels=3):
    """In eval mode, with no branch silenced by a zero scale and BatchNorm that has seen images."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.fill_(1)
                layer.momentum, momentum = 1.0, layer.momentum
        model.train()(torch.rand(8, channels, size, size))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = momentum
    return model.eval()
