"""The loops that touch every byte, in C. Python decides what goes where, for a whole batch at once.

`library` is their only caller. `copies` and `conversions` are the values that describe a copy.
"""
