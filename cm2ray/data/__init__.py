"""Manifests, splits, data checks and importers. Nothing here imports torch."""
