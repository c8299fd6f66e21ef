"""What `h5feed cache` does: it lists a cache folder, and fills one ahead of training."""
