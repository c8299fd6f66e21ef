"""What client and server agree on: messages, batch layout, sample order, errors.

This package is internal to h5feed. The wire format that it implements is public and is written
down in docs/protocol.md.
"""
