"""Optimizers that read and write only the rows that a gradient has, in one pass."""

from ._combined import Combined
from ._optimizers import SGD, Adagrad, Adam

__all__ = ["SGD", "Adagrad", "Adam", "Combined"]
