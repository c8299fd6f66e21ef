"""From boxes to values: files, decoders and the shared cache. h5py is every route's oracle."""
