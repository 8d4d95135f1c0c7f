"""Reading the annotation files of uncut recordings."""
