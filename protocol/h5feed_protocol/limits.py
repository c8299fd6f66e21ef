"""The stated limits. Each lies well above real use, and what is past one is refused at once."""

MAX_MESSAGE = 32 << 20
"""Bytes in one message to the daemon."""
MAX_ENTRIES = 1 << 16
"""Entries in all lists and maps of one such message. An array of indices is one."""
MAX_BATCH = 1 << 20
"""Samples in one request."""
MAX_BUNDLE = 64
"""Batches in one request."""
MAX_PREFETCH = 256
"""Unanswered requests of one client."""
MAX_VIEWS = 8
"""Slots that one client may keep views of. Further batches are copied."""
MAX_PENDING_SAMPLES = 1 << 23
"""Samples in all unanswered requests of one client, and ranges in all its leases."""
MAX_LEASES = 1024
"""Shuffle windows that one client has announced and not yet passed."""
MAX_SAMPLES = 1 << 56
"""Samples in a dataset."""
MAX_GROUPS = 1 << 20
"""Groups in a shuffle plan."""
MAX_PARTITIONS = 1 << 16
"""Partitions of one loader."""
MAX_JOINED = 64
"""Datasets in one session."""
MAX_ITEMS_LISTED = 4096
"""Items in one answer."""
MAX_SAMPLES_LISTED = 1 << 15
"""Samples in one `ListSamples`."""
MAX_INPUTS_LISTED = 256
"""Files of a dataset's code in `Opened`."""
MAX_VIEW_DEPTH = 16
"""Views of a dataset that are each taken from the one before."""
MAX_VIEW_BYTES = 24 << 20
"""Bytes in the keys and the functions of all those views."""
MAX_DATASET_VIEWS = 64
"""Different views that a daemon holds of one dataset."""
