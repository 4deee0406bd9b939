"""Networks: how they are described, sized, built, registered with timm and loaded."""
