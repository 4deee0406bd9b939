"""Plain `nn.Module` parts that work in any network."""
