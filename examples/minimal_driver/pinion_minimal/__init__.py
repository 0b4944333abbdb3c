"""The example driver as a package. Once it is installed, `register("minimal")` finds it."""

from importlib import resources

library = resources.files(__name__) / "libminimal.so"
