"""What the user asked for, as checked and frozen values. No HDF5 file is opened here."""
