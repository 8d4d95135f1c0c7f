"""``cm2ray update``: new classes and clips for a CM²-Net model, without its earlier clips."""
