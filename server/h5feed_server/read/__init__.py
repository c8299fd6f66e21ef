"""From boxes to values. Each route finds a buffer that holds the elements, and copies from there.

h5py is the oracle of every route.
"""
