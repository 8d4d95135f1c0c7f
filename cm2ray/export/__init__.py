"""Writing a model as ONNX graphs, which run without PyTorch."""
