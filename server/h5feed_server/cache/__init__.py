"""Whatever is costly is made once, and kept under one key.

An *entry* is what a *producer* makes: a block of an array, or a record. The task that needs one
makes it (`entries`). It lies in the arena, where workers find it by themselves (`worker_cache`) in
extents that the dispatcher grants and evicts (`extents`), or on disk (`disk`, `files`).
"""
