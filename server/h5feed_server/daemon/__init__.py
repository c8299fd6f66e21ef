"""Connects the scheduler to sockets, shared memory and processes.

One thread, the dispatcher, owns all state. A second one builds catalogs, and hands it results.
"""
