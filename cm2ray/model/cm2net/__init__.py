"""A trained CM²-Net model: one branch for each sensor, which scores the classes by cosine."""
