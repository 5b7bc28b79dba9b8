"""The network, its layers (one cited file each), and its initial weights."""
