"""A Triton kernel's key changes with everything that its code can reach, and with nothing else."""

import importlib
import pickle
import sys

import pytest
import torch

from torch_jit_ops.runtime import Launch, Target, TensorSpec, _triton, binaries, kernel_text

from .support.plans import launches, meta

HEADER = "import typing\nimport triton\nimport triton.language as tl\n"
HELPER = "@triton.jit\ndef helper():\n    return VALUE\n"
COMPUTED = "@triton.constexpr_function\ndef computed():\n    return "
# Another module's source, in which VALUE stands for a number, and an expression of the kernel that gives it.
ROUTES = {
    "constexpr of a module": ("SIZE = tl.constexpr(VALUE)", "other.SIZE"),
    "number of a module": ("SIZE = VALUE", "other.SIZE"),
    "imported constexpr": ("SIZE = tl.constexpr(VALUE)", "SIZE"),
    "member of a tuple": ("SIZES = tl.constexpr((0, VALUE))", "other.SIZES[1]"),
    "attribute of a class": ("class Sizes:\n    SIZE = tl.constexpr(VALUE)", "other.Sizes.SIZE"),
    "inherited attribute": ("class Base:\n    SIZE = VALUE\nclass Sizes(Base): ...", "other.Sizes.SIZE"),
    "attribute of an object": ("class Sizes: ...\nsizes = Sizes()\nsizes.SIZE = VALUE", "other.sizes.SIZE"),
    "property": ("class Sizes:\n    SIZE = property(lambda _: VALUE)\nsizes = Sizes()", "other.sizes.SIZE"),
    "helper": (HELPER, "other.helper()"),
    "helper of a helper": (HELPER + "@triton.jit\ndef outer():\n    return helper()", "outer()"),
    "function in a constexpr": (HELPER + "CHOSEN = tl.constexpr(helper)", "CHOSEN()"),
    "default": ("SIZE = tl.constexpr(VALUE)\n@triton.jit\ndef f(x: tl.constexpr = SIZE):\n    return x", "f()"),
    "closure": (
        "def make(size):\n    @triton.jit\n    def f():\n        return size\n    return f\n"
        "f = make(tl.constexpr(VALUE))",
        "f()",
    ),
    "global of a constexpr function": ("SIZE = VALUE\n" + COMPUTED + "SIZE", "computed()"),
    "entry of a table": ("TABLE = {'a': [VALUE]}\n" + COMPUTED + "sum(TABLE[x][0] for x in 'a')", "computed()"),
    "slot": ("class Sizes:\n    __slots__ = ['SIZE']\nsizes = Sizes()\nsizes.SIZE = VALUE", "other.sizes.SIZE"),
    "object handed to a helper": (
        "class Sizes:\n    SIZE = VALUE\n@triton.constexpr_function\ndef read(x):\n    return x.SIZE",
        "read(other.Sizes)",
    ),
    "plain function": ("import functools\n@functools.cache\ndef f(): return VALUE\n" + COMPUTED + "f()", "computed()"),
    "enum": ("import enum\nclass Size(enum.Enum):\n    A = VALUE", "other.Size.A.value"),
    "dtype": ("KIND = tl.int8 if VALUE == 11 else tl.int16", "tl.full((), 300, other.KIND)"),
    "property of a named tuple": (
        "class Sizes(typing.NamedTuple):\n    a: int\n    SIZE = property(lambda _: VALUE)\nsizes = Sizes(1)",
        "other.sizes.SIZE",
    ),
    "fields of a dataclass": (
        "import dataclasses\nPair = dataclasses.make_dataclass('Pair', ['a', 'b'][:: 1 if VALUE == 11 else -1])\n"
        + COMPUTED
        + "Pair(11, 22).a",
        "computed()",
    ),
    "library function": (
        "from triton.language.extra import libdevice\nexp = tl.exp if VALUE == 11 else libdevice.exp",
        "exp(1.0)",
    ),
    "method of an aggregate": (
        "@tl.core._aggregate\nclass Box:\n    x: tl.constexpr\n    @triton.constexpr_function\n"
        "    def __init__(self, x):\n        self.x = tl.constexpr(x)\n    @triton.jit\n    def get(self):\n"
        "        return VALUE",
        "Box(1).get()",
    ),
    "fields of a named tuple": (
        "Pair = typing.NamedTuple('Pair', [('a', int), ('b', int)][:: 1 if VALUE == 11 else -1])",
        "Pair(11, 22).a",
    ),
}


@pytest.fixture
def variant_of(tmp_path, monkeypatch):
    """Imports a kernel that stores `expression`, and the module `other`, as a new process would."""

    def variant_of(other, expression, **constants):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "other.py").write_text(f"{HEADER}{other}\n")
        imports = f"{HEADER}import other\nfrom other import *\n"
        kernel = f"@triton.jit\ndef kernel(out, GIVEN: tl.constexpr = None):\n    tl.store(out, {expression})\n"
        (folder / "stores.py").write_text(imports + kernel)
        monkeypatch.syspath_prepend(folder)
        module = importlib.import_module("stores")
        del sys.modules["stores"], sys.modules["other"]
        out = TensorSpec.of(torch.empty(1, dtype=torch.int32), Target.named("sm_90"), 0)
        return Launch(module.kernel, 1, (out,), **{name: vars(module)[x] for name, x in constants.items()}).variant

    return variant_of


@pytest.mark.parametrize("route", ROUTES)
def test_key_follows_a_value_by_every_route(variant_of, route):
    other, expression = ROUTES[route]
    variants = [variant_of(other.replace("VALUE", value), expression) for value in ("11", "22", "11")]
    first, changed, again = (binaries.disk_key(variant, 90) for variant in variants)
    assert first == again != changed


def test_edited_constant_of_another_module_is_compiled_again(variant_of):
    variants = [variant_of(f"SIZE = tl.constexpr({value})", "other.SIZE") for value in (11, 22)]
    assert len({binaries.binary(variant, Target.named("sm_90")).cubin for variant in variants}) == 2
    assert len({_triton.compile_for_launcher(variant, "gfx942").asm["hsaco"] for variant in variants}) == 2


def test_key_follows_a_function_given_as_a_constant(variant_of):
    variants = [variant_of(HELPER.replace("VALUE", value), "GIVEN()", GIVEN="helper") for value in ("11", "22", "11")]
    first, changed, again = (binaries.disk_key(variant, 90) for variant in variants)
    assert first == again != changed


def test_constant_that_was_pickled_for_a_worker_gives_the_same_key(variant_of):
    variant = variant_of("KIND = tl.int8", "tl.full((), 1, other.KIND).to(GIVEN)", GIVEN="KIND")
    copied = variant._replace(constants=pickle.loads(pickle.dumps(variant.constants)))
    assert binaries.disk_key(copied, 90) == binaries.disk_key(variant, 90)


def test_key_of_a_built_in_kernel_holds_no_bytecode(monkeypatch):
    """So kernels that one release of Python built serve another."""
    (launch,) = launches("gemm", meta(4096, 4096), meta(4096, 4096))
    key = binaries.disk_key(launch.variant, 90)
    monkeypatch.setattr(kernel_text, "bytecode", lambda _: "of another release")
    assert binaries.disk_key(launch.variant, 90) == key


def test_key_ignores_what_the_kernel_does_not_name(variant_of):
    variants = [variant_of(f"SIZE = 1\nunused = out = {value}", "other.SIZE") for value in (11, 22)]
    assert len({binaries.disk_key(variant, 90) for variant in variants}) == 1


def test_functions_that_call_each_other_have_a_key(variant_of):
    cycle = "@triton.jit\ndef f():\n    return g() + VALUE\n@triton.jit\ndef g():\n    return f()"
    assert len({binaries.disk_key(variant_of(cycle.replace("VALUE", x), "g()"), 90) for x in "12"}) == 2
