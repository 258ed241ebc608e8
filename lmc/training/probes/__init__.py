"""The probes, one to a file."""
