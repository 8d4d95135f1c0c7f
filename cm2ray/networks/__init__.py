"""Plain PyTorch modules for one device, and converters for pretrained weights."""
