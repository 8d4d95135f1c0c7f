"""The steps that every method uses."""
