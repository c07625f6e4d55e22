"""List, verify, prune or clear the kernel cache. Only its first folder is ever changed."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ..runtime import store


def summary(files: Sequence[store.File], noun: str = "kernels") -> str:
    return f"{len(files)} {noun}, {sum(file.size for file in files) / 2**20:.1f} MiB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("list", "verify", "prune", "clear"))
    add("--folder", type=Path, help="work on this folder instead of those of DGJIT_CACHE_DIR")
    add("--limit", metavar="SIZE", help="for prune: what may stay, such as 200M (default: DGJIT_CACHE_LIMIT)")


def _list(folder: Path) -> None:
    files = store.entries(folder)
    print(f"{folder}: {summary(files)}")
    for used, size, path in reversed(files):
        binary, when = store.read_entry(path), time.strftime("%Y-%m-%d %H:%M", time.localtime(used))
        print(f"  {path.stem[:12]}  {when}  {size / 1024:6.0f} KiB  {binary.name if binary else '(damaged)'}")


def _damaged(folder: Path) -> list[store.File]:
    return [file for file in store.entries(folder) if not store.read_entry(file.path) and file.path.exists()]


def _verify(folder: Path) -> bool:
    damaged = _damaged(folder)
    print(f"{folder}: {summary(store.entries(folder))}, {len(damaged)} damaged or unreadable")
    for file in damaged:
        print(f"  {file.path.name}")
    return not damaged


def _shrink(folder: Path, limit: float, clear: bool) -> bool:
    removed = _damaged(folder)
    for file in removed:
        file.path.unlink(missing_ok=True)
    removed += store.prune(folder, 0, abandoned_after=0) if clear else store.prune(folder, limit)
    left = store.entries(folder)
    print(f"{folder}: removed {summary(removed, 'files')}; kept {summary(left)}")
    if stuck := sum(file.size for file in left) > (0 if clear else limit):
        print("Some entries could not be removed; is the folder read-only?", file=sys.stderr)
    return not stuck


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """The status is 1 if `verify` finds damage, or if entries could not be removed."""
    if args.limit is not None and args.action != "prune":
        parser.error(f"--limit is for prune, not for {args.action}")
    if args.folder and not args.folder.is_dir():
        parser.error(f"--folder is {args.folder}; expected a folder that exists")
    try:
        disk = store.default_store()
        limit = disk.limit if args.limit is None else store.parse_size(args.limit, "--limit")
        if not (folders := (args.folder,) if args.folder else disk.folders):
            parser.error("DGJIT_DISABLE_CACHE is set, so there is no cache; unset it, or give --folder")
        if args.action == "verify":
            return int(not all([_verify(folder) for folder in folders]))
        if args.action != "list":
            return int(not _shrink(folders[0], limit, args.action == "clear"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for folder in folders:
        _list(folder)
    return 0
