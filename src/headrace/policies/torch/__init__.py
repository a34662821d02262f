"""TorchPolicy and its parts. Importing this package must not import torch, since compiled workers run without it."""
