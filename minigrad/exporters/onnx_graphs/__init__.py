"""A traced graph in the ops of ONNX. Only `onnx_files.py` needs the `onnx` package."""
