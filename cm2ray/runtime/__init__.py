"""Executing work on Ray or in this process. Only this package imports Ray."""
