"""The reader processes, and the dispatcher's side of them.

Workers are spawned and die with the daemon. Each has its own pipe and never waits on another, so
one that is killed holds no lock.
"""
