"""What can happen to a cache folder. Nothing here knows how h5feed lays the folder out."""

import contextlib
import os
import random
import shutil
import stat
import subprocess
import time
from pathlib import Path

DISK = "96m"
_BYTES_A_FLIP = 64 << 10


class CacheFolder:
    """A folder for `cache_dir`, which the soak owns. Each damage returns how many files it met.

    Where this process may mount one, the folder lies on a small file system of its own. Only that
    is ever filled.
    """

    def __init__(self, disk: Path) -> None:
        disk.mkdir()
        self._disk, self._ballast, self.path = disk, disk / "ballast", disk / "cache"
        command = ["mount", "-t", "tmpfs", "-o", f"size={DISK},mode=700", "h5soak", disk]
        self.can_fill = subprocess.run(command, capture_output=True).returncode == 0

    def close(self) -> None:
        if self.can_fill:
            subprocess.run(["umount", "--lazy", self._disk], check=True)

    def sizes(self) -> dict[Path, int]:
        """Every regular file under the folder, whatever its name."""
        sizes = {}
        for parent, _, names in os.walk(self.path):
            for path in (Path(parent, name) for name in sorted(names)):
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG((found := path.lstat()).st_mode):
                        sizes[path] = found.st_size
        return sizes

    def await_files(self, seconds: float) -> int:
        """Waits until something has been written, but no longer than this."""
        deadline = time.monotonic() + seconds
        while not any(self.sizes().values()) and time.monotonic() < deadline:
            time.sleep(0.002)
        return len(self.sizes())

    def delete(self) -> int:
        count = len(self.sizes())
        shutil.rmtree(self.path, ignore_errors=True)
        return count

    def truncate(self, rng: random.Random) -> int:
        sizes = self.sizes()
        for path, size in sizes.items():
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, rng.choice([0, rng.randint(0, size), max(size - 1, 0)]))
        return len(sizes)

    def flip_bits(self, rng: random.Random, only_large: bool) -> int:
        """Keeps the files' times, as decay would. A running daemon may remove a file meanwhile.

        Damage to a small file that describes a large one may hide whether the large one is checked
        at all, which is what `only_large` is for.
        """
        sizes = self.sizes()
        least = max(sizes.values(), default=0) // 8 if only_large else 0
        chosen = {path: size for path, size in sizes.items() if size > least}
        for path, size in chosen.items():
            with contextlib.suppress(OSError):
                _flip_bits_of(path, rng.sample(range(size), 1 + size // _BYTES_A_FLIP), rng)
        return len(chosen)

    def fill(self, rng: random.Random) -> int:
        """Empties the folder, so that there is much to write, and leaves it less than 2 MiB."""
        count = self.delete()
        with self._ballast.open("ab", buffering=0) as ballast:
            with contextlib.suppress(OSError):  # The file system is full.
                while True:
                    ballast.write(bytes(1 << 20))
            ballast.truncate(max(ballast.tell() - rng.randrange(2 << 20), 0))
        return count

    def make_room(self) -> None:
        """Undoes `fill`."""
        self._ballast.unlink(missing_ok=True)


def _flip_bits_of(path: Path, offsets: list[int], rng: random.Random) -> None:
    before = path.stat()
    path.chmod(before.st_mode | stat.S_IWUSR)
    with path.open("r+b", buffering=0) as file:
        for offset in offsets:
            for byte in os.pread(file.fileno(), 1, offset):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << rng.randrange(8)]), offset)
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
