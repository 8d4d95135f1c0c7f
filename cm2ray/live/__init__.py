"""Events from live feeds: cameras, microphones and lines of sensor data."""
