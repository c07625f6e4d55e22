"""The kernel cache: what it keeps, what its key holds, and how it survives a bad disk."""

import errno
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.runtime import Target, _triton, binaries, store
from torch_jit_ops.runtime.store import Binary, Store

from .support.plans import H100, launches, meta
from .support.processes import PACKAGE, last_line_of

ENTRY = Binary("kernel", b"\x7fELF\n" + bytes(range(256)), 128, 1024, [[[64, 64], 3]])

BUILD = """
    import torch, torch_jit_ops
    from torch_jit_ops.registrations.gemm import gemm
    from torch_jit_ops.runtime import Target, binaries

    assert torch_jit_ops.__file__.startswith(__import__("os").getcwd())
    a, target = torch.empty(64, 64, dtype=torch.bfloat16, device="meta"), Target.named("sm_90")
    args = gemm.signature.join((a, a), {})
    for launch in gemm.plan(args, gemm.allocate(args), target).launches:
        binaries.binary(launch.variant, target)
    print("compiled", torch_jit_ops.cache_info().compiles, "read", torch_jit_ops.cache_info().disk_hits)
"""


@pytest.fixture
def variant():
    (launch,) = launches("quantize", meta(32, 128), (1, 128))
    return launch.variant


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Forgets what a new process would not know, and sets its environment. The cache is in `tmp_path`."""

    def restart(**environment):
        for name, value in ({"DGJIT_CACHE_DIR": tmp_path, "DGJIT_DISABLE_CACHE": ""} | environment).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(binaries, "_in_memory", {})
        monkeypatch.setattr(binaries, "counts", binaries.CacheInfo())
        store.default_store.cache_clear()

    restart()
    yield restart
    store.default_store.cache_clear()


def compiles_and_hits(variant):
    assert binaries.binary(variant, H100).cubin.startswith(b"\x7fELF")
    return torch_jit_ops.cache_info().compiles, torch_jit_ops.cache_info().disk_hits


def test_cache_built_without_a_toolchain_serves_another_install_until_a_helper_changes(tmp_path):
    cache, toolkit, install = tmp_path / "kernel cache", tmp_path / "cuda", tmp_path / "another install"
    (toolkit / "include").mkdir(parents=True)
    (toolkit / "include" / "cuda.h").write_text("#error broken\n")
    bare = {"DGJIT_CACHE_DIR": cache, "PATH": "", "CUDA_HOME": toolkit, "TRITON_CACHE_DIR": toolkit / "include/cuda.h"}
    assert last_line_of(BUILD, **bare) == "compiled 1 read 0"

    shutil.copytree(PACKAGE, install / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    assert last_line_of(BUILD, install, **bare) == "compiled 0 read 1"

    helper = install / PACKAGE.name / "kernels" / "schedule.py"
    helper.write_text(helper.read_text().replace("(size - 1)", "(-1 + size)"))
    assert last_line_of(BUILD, install, **bare) == "compiled 1 read 0"


def test_key_holds_the_gpu_the_options_the_constants_and_the_compiler(variant):
    (other,) = launches("quantize", meta(32, 128), (1, 128), power_of_two=True)
    (fp16,) = launches("quantize", meta(32, 128, dtype=torch.float16), (1, 128))
    variants = [variant, other.variant, fp16.variant, variant._replace(num_warps=1), variant._replace(maxnreg=64)]
    keys = [*[_triton.identity(each, 90) for each in variants], _triton.identity(variant, 100)]
    with mock.patch("triton.__version__", "0.0"):
        identity = _triton._compiler_identity.__wrapped__()
    with mock.patch.object(_triton, "_compiler_identity", return_value=identity):
        keys.append(_triton.identity(variant, 90))
    assert len(set(keys)) == len(keys)


def test_kernel_comes_from_memory_then_from_disk(restart, variant):
    assert compiles_and_hits(variant) == compiles_and_hits(variant) == (1, 0)
    built = binaries.binary(variant, H100)
    restart()
    assert compiles_and_hits(variant) == (0, 1)
    assert binaries.binary(variant, H100) == built


def test_each_gpu_has_its_own_entry(restart, variant, tmp_path):
    assert binaries.binary(variant, H100) != binaries.binary(variant, Target.named("sm_120"))
    assert len(list(tmp_path.iterdir())) == 2


def test_threads_that_need_one_kernel_compile_it_once(restart, variant):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(compiles_and_hits, [variant] * 4)) == {(1, 0)}


def test_any_truncated_or_altered_entry_is_a_miss(tmp_path):
    disk = Store((tmp_path,))
    disk.write("key", ENTRY)
    assert disk.read("key") == ENTRY
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            assert disk.read("key") is None


def test_entry_under_another_key_is_a_miss(tmp_path):
    Store((tmp_path,)).write("key", ENTRY)
    (tmp_path / "key.kernel").rename(tmp_path / "other.kernel")
    assert Store((tmp_path,)).read("other") is None


def test_damaged_entry_is_compiled_again_and_replaced(restart, variant, tmp_path):
    compiles_and_hits(variant)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    for outcome in ((1, 0), (0, 1)):
        restart()
        assert compiles_and_hits(variant) == outcome


def test_writers_of_one_entry_never_show_a_reader_half_of_it(tmp_path):
    def write_then_read(_):
        Store((tmp_path,)).write("key", ENTRY)
        return Store((tmp_path,)).read("key")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_then_read, range(200))) == [ENTRY] * 200
    assert [file.name for file in tmp_path.iterdir()] == ["key.kernel"]


def test_folder_that_cannot_be_made_only_costs_a_warning(restart, variant, tmp_path, caplog):
    (tmp_path / "file").touch()
    restart(DGJIT_CACHE_DIR=tmp_path / "file" / "cache")
    assert compiles_and_hits(variant) == (1, 0)
    assert "cannot be written" in caplog.text


def test_full_disk_leaves_nothing_behind(restart, variant, tmp_path):
    with mock.patch.object(Path, "write_bytes", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert compiles_and_hits(variant) == (1, 0)
    assert not list(tmp_path.iterdir())


def test_read_only_cache_is_still_read(tmp_path):
    disk = Store((tmp_path,))
    disk.write("old", ENTRY)
    tmp_path.chmod(0o500)
    try:
        writable = os.access(tmp_path, os.W_OK)  # To root it is.
        disk.write("new", ENTRY)
        assert (disk.read("old"), disk.read("new")) == (ENTRY, ENTRY if writable else None)
    finally:
        tmp_path.chmod(0o700)


def test_all_folders_are_read_and_the_first_is_written(restart, tmp_path):
    own, shipped = tmp_path / "my own", tmp_path / "shipped"
    Store((shipped,)).write("old", ENTRY)
    restart(DGJIT_CACHE_DIR=f"{own}{os.pathsep}{shipped}")
    store.default_store().write("new", ENTRY)
    assert [[file.stem for file in folder.iterdir()] for folder in (own, shipped)] == [["new"], ["old"]]
    (own / "old.kernel").write_bytes(b"damaged")
    assert store.default_store().read("old") == ENTRY


def test_disabled_cache_is_neither_read_nor_written(restart, variant, tmp_path):
    restart(DGJIT_DISABLE_CACHE=1)
    compiles_and_hits(variant)
    assert not list(tmp_path.iterdir())
    for disabled in (0, 1):
        restart(DGJIT_DISABLE_CACHE=disabled)
        assert compiles_and_hits(variant) == (1, 0)


def test_on_compile_objects_to_compiles_but_not_to_disk_hits(restart, variant):
    with torch_jit_ops.options(on_compile="error"), pytest.raises(RuntimeError, match=r"quantize_tiles.*on_compile"):
        binaries.binary(variant, H100)
    with torch_jit_ops.options(on_compile="warn"), pytest.warns(RuntimeWarning, match="compiling quantize_tiles"):
        assert compiles_and_hits(variant) == (1, 0)
    for setting in ("warn", "error"):
        restart()
        with (
            torch_jit_ops.options(on_compile=setting),
            warnings.catch_warnings(action="error", category=RuntimeWarning),
        ):
            assert compiles_and_hits(variant) == (0, 1)


def key_of(number):
    return f"{number:064x}"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_cache_is_private_unless_its_folder_was_opened_to_others(tmp_path):
    folder, umask = tmp_path / "cache", os.umask(0o022)
    try:
        Store((folder,)).write("private", ENTRY)
        assert [path.stat().st_mode & 0o777 for path in (folder, folder / "private.kernel")] == [0o700, 0o600]
        folder.chmod(0o750)
        Store((folder,)).write("shared", ENTRY)
        assert (folder / "shared.kernel").stat().st_mode & 0o777 == 0o640
    finally:
        os.umask(umask)


def test_limit_removes_the_least_recently_used_of_our_files_in_the_first_folder(tmp_path):
    own, shipped = tmp_path / "own", tmp_path / "shipped"
    for folder in (own, shipped):
        for i in range(3):
            Store((folder,)).write(key_of(i), ENTRY)
            age(folder / f"{key_of(i)}.kernel", 100 - i)
    foreign, fresh = ["notes.kernel", "my.lock", "a.draft"], f"{key_of(8)}.{'0' * 16}.draft"
    for name in (*foreign, f"{key_of(9)}.{'0' * 16}.draft", f"{key_of(9)}.lock"):
        (own / name).write_bytes(bytes(10_000))
        age(own / name, 10_000)
    (own / fresh).touch()
    before = store.entries(shipped)
    disk = Store((own, shipped), limit=3 * before[0].size)
    disk.read(key_of(0))
    disk.write(key_of(3), ENTRY)
    assert set(os.listdir(own)) == {*foreign, fresh, *[f"{key_of(i)}.kernel" for i in (0, 2, 3)]}
    assert disk.read(key_of(1)) == ENTRY
    assert store.entries(shipped) == before


def test_limit_comes_from_the_environment(restart):
    for text, limit in {"": 2**30, "1000": 1000, "1.5k": 1536, "2 GiB": 2**31, "none": float("inf")}.items():
        restart(DGJIT_CACHE_LIMIT=text)
        assert store.default_store().limit == limit
    restart(DGJIT_CACHE_LIMIT="lots")
    with pytest.raises(ValueError, match="DGJIT_CACHE_LIMIT is 'lots'; expected a size"):
        store.default_store()


def test_threads_compile_different_kernels_at_once(restart, variant):
    both = threading.Barrier(2, timeout=10)

    def compile_together(*_):
        both.wait()
        return ENTRY

    with mock.patch.object(_triton, "compile_binary", compile_together), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(binaries.binary, [variant, variant._replace(num_warps=1)], [H100] * 2)) == [ENTRY] * 2


@pytest.fixture
def ranks(restart, variant, monkeypatch, tmp_path_factory):
    """`ranks.start(prepare)` forks a process that needs three kernels, from a compiler that only takes time."""
    context, started = multiprocessing.get_context("fork"), []
    record = tmp_path_factory.mktemp("record") / "compiles"
    variants = [variant._replace(num_warps=n) for n in (1, 2, 4)]
    record.touch()

    def compile_slowly(variant, _):
        with record.open("a") as file:
            file.write(f"{variant.num_warps}\n")
        time.sleep(0.05)
        return replace(ENTRY, threads=variant.num_warps)

    def rank(prepare):
        prepare()
        assert [binaries.binary(each, H100).threads for each in variants] == [1, 2, 4]

    def start(prepare=lambda: None, count=1):
        started.extend(context.Process(target=rank, args=(prepare,)) for _ in range(count))
        for process in started[-count:]:
            process.start()
        return started[-count:]

    monkeypatch.setattr(_triton, "compile_binary", compile_slowly)
    binaries.disk_key(variant, 90)  # So that the source is parsed once.
    yield SimpleNamespace(start=start, compiles=lambda: sorted(record.read_text().split()), barrier=context.Barrier)
    for process in started:
        process.kill()
        process.join()


def statuses(processes):
    for process in processes:
        process.join(20)
    return [process.exitcode for process in processes]


def signalled_while_writing(number):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        os.kill(os.getpid(), number)

    return lambda: mock.patch.object(Path, "write_bytes", write_half).start()


def test_ranks_that_start_together_compile_each_kernel_once(ranks, tmp_path):
    assert statuses(ranks.start(ranks.barrier(16).wait, 16)) == [0] * 16
    assert ranks.compiles() == ["1", "2", "4"]
    assert [bool(store.read_entry(path)) for path in tmp_path.glob("*.kernel")] == [True] * 3


def test_ranks_killed_while_writing_harm_no_other(ranks, tmp_path):
    doomed = ranks.start(signalled_while_writing(signal.SIGKILL), 4)
    doomed[0].join(20)
    assert statuses(ranks.start(count=12)) == [0] * 12
    killed = statuses(doomed).count(-signal.SIGKILL)
    assert len(list(tmp_path.glob("*.draft"))) == killed > 0
    assert len(ranks.compiles()) == 3 + killed
    store.prune(tmp_path, store.DEFAULT_LIMIT, abandoned_after=0)
    assert [bool(store.read_entry(path)) for path in tmp_path.iterdir()] == [True] * 3


def test_stopped_holder_of_a_lock_only_delays_the_others(ranks, monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 0.3)
    (holder,) = ranks.start(signalled_while_writing(signal.SIGSTOP))
    os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
    assert statuses(ranks.start(count=15)) == [0] * 15
    assert holder.is_alive()


@pytest.mark.parametrize(
    ("broken", "error"),
    [
        ("fcntl.flock", errno.ENOLCK),  # NFS without a lock server,
        ("pathlib.Path.read_bytes", errno.ENOENT),  # or where a rename does not show yet.
        ("pathlib.Path.write_bytes", errno.ENOSPC),
        ("os.open", errno.EROFS),
    ],
)
def test_ranks_get_their_kernels_on_a_failing_disk(ranks, tmp_path, broken, error):
    failing = mock.patch(broken, side_effect=OSError(error, os.strerror(error)))
    with mock.patch.object(store, "LOCK_SECONDS", 0.2):
        assert statuses(ranks.start(failing.start, 16)) == [0] * 16
    assert all(store.read_entry(file.path) for file in store.entries(tmp_path))
    assert not list(tmp_path.glob("*.draft"))


def test_memory_is_bounded_over_many_shapes():
    def blocks_after(sizes):
        for i in sizes:
            launches("gemm", meta(1 + i % 5000, 64 + 8 * i), meta(64 + 8 * i, 64 + 8 * (i % 777)))
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(range(5000))
    assert blocks_after(range(5000, 20_000)) - full < 3000  # One object kept for each shape would be 15,000.
