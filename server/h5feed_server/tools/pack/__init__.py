"""`h5feed pack`: one module for each kind of source, and the job that picks among them.

A source is only ever read, in batches of bounded size, and the output appears whole or not at all.
"""
