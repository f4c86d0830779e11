"""The command line, devices and ranks, torch's engine, errors and files."""
