"""The steps of CM²-Net: sensors learned one after another."""
