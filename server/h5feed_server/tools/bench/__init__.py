"""Times h5feed beside plain h5py, for `h5feed bench` and `h5feed demo`."""
