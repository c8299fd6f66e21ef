"""What h5feed is raced against. A loader's module offers its set-ups, and a trial picks one."""
