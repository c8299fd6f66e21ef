"""The way to a server: sessions, the slots that batches arrive in, and pending requests."""
