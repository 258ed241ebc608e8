"""The command line: the only package that prints, exits or changes the process."""
