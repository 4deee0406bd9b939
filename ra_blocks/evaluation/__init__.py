"""Robust accuracy that carries its protocol, for any `nn.Module`."""
