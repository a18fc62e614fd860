"""Device, precision, KV caches and the fast paths."""
