"""`make gpu-check`: builds Weft, tests it on each GPU, and races it against PyTorch, in parts with a time limit."""
