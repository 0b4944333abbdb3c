"""`HashMap` and `HashTensor`, which adapt the C++ tables to Python and PyTorch."""
