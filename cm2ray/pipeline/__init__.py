"""The job graph and its steps, from settings to published results."""
