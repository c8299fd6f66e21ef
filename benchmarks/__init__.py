"""h5feed's benchmarks. Run `python -m benchmarks --list` from the checkout to see them."""
