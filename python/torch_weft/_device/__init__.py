"""The `weft` device: builds and loads the shim of python/shim, and registers it with PyTorch."""
