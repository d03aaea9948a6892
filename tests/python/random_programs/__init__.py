"""Seeded programs of many ops, which Weft runs by both routes, forward and backward, against eager PyTorch."""
