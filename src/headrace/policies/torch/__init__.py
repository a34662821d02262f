"""TorchPolicy. Only these modules import torch."""

from headrace.core.checks import require

require("torch", "torch")
