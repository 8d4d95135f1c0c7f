"""Predictions from a model directory, without Ray or DeepSpeed."""
