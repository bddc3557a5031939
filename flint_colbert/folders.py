"""Write a folder beside its destination, then put it in place in one step."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ujson
from filelock import FileLock, Timeout

from flint_colbert.errors import FlintError, Unavailable

StrPath = str | os.PathLike[str]

_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


def absolute(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


def is_occupied(path: Path) -> bool:
    """Whether writing a folder at `path` would replace anything."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def require_free(path: StrPath) -> None:
    if is_occupied(absolute(path)):
        raise FlintError(f"{path} already exists; choose another path")


class Workspace:
    """The hidden folder `.NAME.flint` beside a destination, held by one writer. It outlives a crash."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.root = target.with_name(f".{target.name}.flint")
        self.next = self.root / "next"
        self.incoming, self.resumable = self.root / "incoming", self.root / "build"
        self.spool = self.resumable / "spool.sqlite"
        self._previous, self._plan = self.root / "previous", self.resumable / "plan.json"

    @contextmanager
    def scratch(self) -> Iterator[None]:
        shutil.rmtree(self.incoming, ignore_errors=True)
        self.incoming.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(self.incoming, ignore_errors=True)

    def resume(self, plan: object) -> bool:
        """Keep what an interrupted writer left if it had the same `plan`, and otherwise start afresh."""
        if self._plan.exists() and self._plan.read_text() == ujson.dumps(plan):
            self.next.mkdir(exist_ok=True)
            for partial in self.next.glob(".*.partial"):
                partial.unlink()
            return True
        for folder in (self.resumable, self.next):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        self._plan.write_text(ujson.dumps(plan))
        return False

    def recover(self) -> None:
        """Undo a two-step replacement that was killed between its steps."""
        if self._previous.exists() and not self.target.exists():
            self._previous.rename(self.target)

    def clear(self) -> None:
        for entry in self.root.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)

    def publish(self, replaces: Callable[[str], object]) -> None:
        """Make `next` the destination. Entries there are kept unless `replaces` claims their name."""
        # From here `next` holds the user's files and then the old state, which must never be taken for a start.
        self._plan.unlink(missing_ok=True)
        if self.target.exists():
            for entry in self.target.iterdir():
                if not replaces(entry.name) and not os.path.lexists(self.next / entry.name):
                    share(entry, self.next / entry.name)
            shutil.copymode(self.target, self.next)
        for entry in [*self.next.iterdir(), self.next]:
            if not entry.is_symlink():
                sync(entry)
        if not is_occupied(self.target):
            self.next.rename(self.target)
        elif not _exchange(self.next, self.target):
            shutil.rmtree(self._previous, ignore_errors=True)
            self.target.rename(self._previous)
            self.next.rename(self.target)
        sync(self.target.parent)
        self.clear()


@contextmanager
def workspace(target: Path, wait: float = 0) -> Iterator[Workspace]:
    """Lock `target` against other writers. What is left in the workspace is there for the next one."""
    if os.path.ismount(target) or target == Path.cwd():
        raise FlintError(f"{target} is a mount point or the working directory; name a folder inside it")
    work = Workspace(target)
    work.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work.root / "lock")
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise Unavailable(f"another process is writing {target}") from None
    try:
        work.recover()
        yield work
    finally:
        with suppress(OSError):
            (work.root / "lock").unlink()
            work.root.rmdir()
        lock.release()


@contextmanager
def new_folder(
    path: StrPath, overwrite: bool = False, replaces: Callable[[str], object] = lambda name: False
) -> Iterator[Path]:
    """Yield an empty folder that appears at `path`, whole, if the block succeeds.

    What was there is kept, unless the new folder has its name or `replaces` claims it.
    """
    with workspace(absolute(path)) as work:
        if not overwrite:
            require_free(path)
        work.clear()
        work.next.mkdir()
        try:
            yield work.next
            work.publish(replaces)
        finally:
            work.recover()
            work.clear()


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def share(source: StrPath, destination: StrPath) -> None:
    """Give a file or a tree a second name, or a copy where the file system has no hard links."""
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, destination, symlinks=True, copy_function=share)
        return
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders atomically. False where the file system cannot, as on NFS."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(one), bytes(other), _EXCHANGE) == 0)
    swap = getattr(libc, "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _EXCHANGE) == 0
