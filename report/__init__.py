"""Runs read back and compared: arms, statistics, the table and the figures."""
