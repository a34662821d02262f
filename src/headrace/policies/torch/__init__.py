"""TorchPolicy. Only these modules import torch."""
