"""`python -m torch_pinion demo`. It uses only the package's public API."""
