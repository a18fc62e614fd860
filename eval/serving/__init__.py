"""The serving engines: what they can serve, how to start them, and how to read their counters."""
