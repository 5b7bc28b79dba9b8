"""Argument parsing, console output and signal handling for all commands."""
