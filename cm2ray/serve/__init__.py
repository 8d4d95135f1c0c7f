"""The HTTP server, on Ray Serve."""
