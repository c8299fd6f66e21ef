"""Which samples come when. All of it is a pure function of the plans, the arguments and the seed.

Saved states rely on these orders, so they never change. There is no I/O here.
"""
