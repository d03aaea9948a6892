"""`torch_weft.export`: from a model to one file."""
