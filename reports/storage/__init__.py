"""Study records and report files on disk. The reader is here, because `reports` does not import `search`."""
