"""The registry of built-in components, and users' parts files."""
