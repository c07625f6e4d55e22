"""The commands `info`, `explain`, `warmup` and `cache`."""

import os
import re

import pytest

from torch_jit_ops.__main__ import main
from torch_jit_ops.commands import info
from torch_jit_ops.runtime import Target, store
from torch_jit_ops.runtime.store import Binary

from .support.backends import HAS_GPU, needs_gpu
from .support.plans import launches, meta, scratch_bytes

HOPPER = ["--target", "sm_90"]


@pytest.fixture
def folders(monkeypatch, tmp_path):
    """The cache is two folders of three entries each."""
    folders = tmp_path / "own", tmp_path / "shipped"
    for folder in folders:
        for i in range(3):
            store.publish(folder, str(i) * 64, Binary(f"kernel_{i}", bytes(1000), 32, 0, []))
    monkeypatch.setenv("DGJIT_CACHE_DIR", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("DGJIT_DISABLE_CACHE", "")
    store.default_store.cache_clear()
    yield folders
    store.default_store.cache_clear()


def test_info_names_versions_gpus_and_folders(folders, capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for part in ("triton: 3.", "--target sm_" if HAS_GPU else "GPU: none", f"{folders[1]} (3 kernels"):
        assert part in text
    assert "FP8 ops: no, they need sm_89 (Ada) or newer" in info.support(Target.named("sm_80"))


def test_explain_shows_the_real_plan(capsys):
    assert main(["explain", "gemm:512,16384", "--rows", "8", *HOPPER]) == 0
    text = capsys.readouterr().out
    (launch,) = planned = launches("gemm", meta(8, 16384), meta(512, 16384).t())
    assert re.search(r"tile 8 x \d+, K split \d+ ways, estimated \d+\.\d us", text)
    assert f"hopper_gemm, grid {launch.grid[0]} x" in text
    assert f"scratch: {scratch_bytes(planned):,} bytes" in text


@pytest.mark.parametrize(
    ("problem", "products"),
    [
        ("scaled_gemm:512,512 --bias --residual --activation swiglu", 1),
        ("fp8_linear:512,512 --no-fp8 --portable", 1),
        ("gated_linear:512,512 --fp8", 1),
        ("grouped_gemm:4,512,512 --fp8 --bias", 1),
        ("moe:8,2,512,256 --fp8 --bias", 2),
    ],
)
def test_explain_knows_each_op(problem, products, capsys):
    assert main(["explain", *problem.split(), "--rows", "300", *HOPPER, "--sms", "114"]) == 0
    text = capsys.readouterr().out
    assert text.count("product: ") == products
    assert "114 SMs" in text


@pytest.mark.parametrize("where", [HOPPER, pytest.param([], marks=needs_gpu)], ids=["named", "here"])
def test_warmup_fills_a_folder(where, tmp_path, capsys):
    assert main(["warmup", "gemm:64,64", "--rows", "2-4", "--out", str(tmp_path / "out"), *where]) == 0
    assert int(capsys.readouterr().out.split()[0]) == len(store.entries(tmp_path / "out")) > 0


def test_cache_is_listed_verified_pruned_and_cleared(folders, capsys):
    own, shipped = folders
    (own / "mine.txt").touch()
    assert main(["cache", "list"]) == main(["cache", "verify"]) == 0
    assert capsys.readouterr().out.count("kernel_1") == 2
    (own / f"{'1' * 64}.kernel").write_bytes(b"damaged")
    assert main(["cache", "verify"]) == 1
    assert "1" * 64 in capsys.readouterr().out
    for arguments, left in ((["prune"], 2), (["prune", "--limit", "2K"], 1), (["clear"], 0)):
        assert main(["cache", *arguments]) == 0
        assert len(store.entries(own)) == left
    assert (os.listdir(own), len(os.listdir(shipped))) == (["mine.txt"], 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain conv:1,2 --rows 1", "expected one of gemm:N,K"),
        ("explain gemm:1,2,3 --rows 1 --target sm_90", "expected N,K"),
        ("explain gemm:8,0 --rows 1", "expected a positive integer"),
        ("explain gemm:8,8 --rows 1 --target h100", "expected one of sm_80"),
        ("explain gemm:8,8 --rows 1 --target sm_90 --activation nope", "activation is 'nope'"),
        ("explain fp8_linear:128,128 --rows 1 --target sm_80", "FP8 needs sm_89"),
        ("warmup gemm:8,8 --rows 9-3", "smaller number first"),
        ("warmup moe:8,2,8,8 --rows 9 --residual", "moe takes no residual"),
        ("cache prune --limit big", "--limit is 'big'"),
        ("cache clear --limit 1G", "is for prune"),
        ("cache list --folder nowhere", "expected a folder that exists"),
    ],
)
def test_bad_input_is_explained(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err
