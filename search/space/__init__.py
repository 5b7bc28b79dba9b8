"""The space file: schema, distributions and designs."""
