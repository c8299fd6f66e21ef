"""Connects the scheduler to sockets, shared memory and processes.

One thread, the dispatcher, owns all state. Each dataset that is being loaded has a thread of its
own, which hands its result to the dispatcher.
"""
