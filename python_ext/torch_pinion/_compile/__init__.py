"""What `torch.compile` and `torch.export` need: result shapes, and the backend for the device."""
