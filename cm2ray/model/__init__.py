"""Saving, loading and running a trained model, whichever method made it."""
