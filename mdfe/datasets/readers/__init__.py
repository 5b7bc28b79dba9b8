"""Readers for each dataset layout, and the parsing and checks that they share. `loading.READERS` lists them."""
