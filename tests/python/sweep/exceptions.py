"""The entries that do not pass, and why. docs/device.md lists them too. Both lists are strict."""

BY_DEVICE = "PyTorch's Python code picks another accumulation dtype off the CPU"

# Results that differ from the CPU's, by test and entry.
DIFFERENCES = {
    "test_forward_bfloat16[nn.functional.linear_cross_entropy.chunked]": BY_DEVICE,
    "test_forward_bfloat16[nn.functional.linear_cross_entropy.chunked_none]": BY_DEVICE,
}

# The database lists these for the CPU, which refuses every sample. By a pattern of the test's name,
# with the CPU's message.
REFUSED_BY_THE_CPU = {
    r"test_\w+\[jiterator_\w+\]": "Jiterator is only supported on CUDA",
    r"test_out\[equal\]": "unexpected keyword argument 'out'",
    r"test_out\[histogramdd\]": r"histogramdd\(\)|expected Tensor as element 0",
}
