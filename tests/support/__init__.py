"""What the tests share: tables of cases, and ways to run a model and compare it with PyTorch."""
