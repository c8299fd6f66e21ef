"""What runs when: plain objects that take events and give actions.

Nothing here touches a socket, a process or shared memory. And nothing here can change a batch:
a block that finds no room is produced by the task that needs it.
"""
