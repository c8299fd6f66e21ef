"""What runs when: plain objects that take events and give actions.

Nothing here touches a socket or a process. And nothing here can change a batch: a task that gets no
room for an entry reads from the files.
"""
