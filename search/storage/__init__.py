"""Typed reads and writes of the store. Study records are in `reports.storage`."""
