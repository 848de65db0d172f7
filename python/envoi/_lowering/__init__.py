"""Turns what torch.export gives into the IR. Only this package and its users import torch."""
