"""Every operator alone, at the sizes that models use, beside eager PyTorch."""
