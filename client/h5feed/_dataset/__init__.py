"""What `connect`, `open`, `zip` and `mix` give, and all that is asked of it without a loader."""
