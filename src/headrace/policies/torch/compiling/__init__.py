"""Exports a module to ONNX and runs the result. Workers load `compiled_policy` and `onnx_network` without torch."""
