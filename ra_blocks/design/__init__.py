"""Choosing a network: the allocator, the principles of Peng et al. (2023), and the paper's variants."""
