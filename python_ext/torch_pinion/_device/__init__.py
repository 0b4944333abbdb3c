"""The device: registration, `torch.pinion`, pinned and shared memory, and the race checker."""
