"""Export to ONNX. The modules of this package require the optional ``onnx`` package."""
