"""TorchPolicy and its parts. Nothing else in `policies` imports torch."""

from headrace.core.checks import require

require("torch", "torch")
