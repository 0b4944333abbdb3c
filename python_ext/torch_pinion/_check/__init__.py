"""`python -m torch_pinion check-operators`: compares a driver's operators with the CPU's."""
