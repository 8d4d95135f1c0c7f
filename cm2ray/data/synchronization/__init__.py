"""Finding a sensor's offset and drift from the activity that two recordings share."""
