"""The device mesh, the table of logical axes, and hosts."""
