"""What the kept results of one `prepare` depend on, beyond its code and its samples.

Results belong to an *edition*, whose random name is part of their keys. A ledger lists the files
that were read for the edition, and checksums of a few results from each data file. A load that
finds any of them changed begins a new edition, which drops all results at once.

A ledger is a file of JSON lines, each behind its checksum, to which all workers append before they
keep a result. One that is lost or damaged only ends its edition.
"""

import contextlib
import json
import os
import secrets
import zlib

from h5feed_protocol.columns import Bytes
from h5feed_protocol.user_modules import digest_of_value
from h5feed_server.pipeline.file_reads import FileState
from h5feed_server.pipeline.record_format import read_record

_RESULTS_OF_A_FILE = 3


class Ledger:
    """One edition, as one worker knows it. Without one that is given, it is the latest."""

    def __init__(self, path: str, key: str, edition: str = "") -> None:
        self.key, self.edition, self._path = key, edition, path
        self.files: dict[str, FileState] = {}
        self.checksums: dict[str, dict[int, str]] = {}
        """By the key of a segment's inputs, and by a record's number in that segment."""
        self._read_up_to = 0
        self._catch_up(follow=not edition)

    def begin_edition(self) -> None:
        """Where two loads do so at once, both take the edition that is entered first."""
        ended, new = self.edition, secrets.token_hex(16)
        self._append("edition", self.key, ended, new)
        self._catch_up(follow=True)
        if self.edition in (ended, ""):
            self.edition, self.files, self.checksums = new, {}, {}

    def note_file(self, path: str, state: FileState) -> bool:
        """Returns whether the file is as it was for the edition's other results."""
        if path not in self.files:
            self._catch_up()
        if path not in self.files:
            self.files[path] = state
            self._append("file", self.edition, path, *state)
        return self.files[path].is_like(state)

    def note_result(self, inputs: str, number: int, record: Bytes) -> None:
        known = self.checksums.setdefault(inputs, {})
        if len(known) < _RESULTS_OF_A_FILE:
            self._catch_up()
        if len(known) < _RESULTS_OF_A_FILE and number not in known:
            known[number] = checksum_of(record)
            self._append("result", self.edition, inputs, number, known[number])

    def _catch_up(self, follow: bool = False) -> None:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._read_up_to)
            for line in filter(lambda line: line.endswith(b"\n"), file):
                self._read_up_to += len(line)
                self._enter(line, follow)

    def _enter(self, line: bytes, follow: bool) -> None:
        text = line.partition(b" ")[2].rstrip()
        match json.loads(text) if text and line == _line_of(text) else None:
            case ["file", self.edition, str(path), int(size), int(mtime), int(ctime), str(digest)]:
                self.files.setdefault(path, FileState(size, mtime, ctime, digest))
            case ["result", self.edition, str(inputs), int(number), str(checksum)]:
                self.checksums.setdefault(inputs, {})[number] = checksum
            case ["edition", self.key, self.edition, str(edition)] if follow:
                self.edition, self.files, self.checksums = edition, {}, {}
            case None if follow and line.strip():
                self.edition = ""

    def _append(self, *entry: object) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            with open(os.open(self._path, flags, 0o600), "wb") as file:
                # The first line break ends whatever a full disk has left unfinished.
                file.write(b"\n" + _line_of(json.dumps(entry).encode()))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


def _line_of(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def checksum_of(record: Bytes) -> str:
    """Of its values, since the gaps between those hold anything."""
    return digest_of_value(read_record(record.copy()))[:16]
