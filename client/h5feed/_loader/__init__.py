"""The iterator that trainers use.

`next()` asks the `Prefetcher` for the step at the cursor. That draws bundles of steps from the
`Stepper`, has the `Router` turn them into reads, and submits those to a `RequestQueue` for each
connection. The answers come back the same way.
"""
