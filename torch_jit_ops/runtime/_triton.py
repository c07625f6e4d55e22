"""Triton as a compiler: the one module that uses its private names.

The stages are run here and not by `triton.compile`, which hashes all of Triton first (half a second)
and fails where its own cache folder cannot be written.
"""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from .arguments import Type, parameter_codes
from .kernel_text import kernel_text
from .launch import Variant
from .parameters import leaves, refuse_map_reductions
from .store import Binary

_ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def _signature(
    described: Type, path: tuple[int, ...], constants: dict[Any, Any], hints: dict[Any, Any], gluon: bool
) -> Any:
    """Triton's spelling of a type. It wants constants and hints apart, each under its path."""
    match described:
        case ("tuple", kind, *members):
            spelled = [_signature(member, (*path, i), constants, hints, gluon) for i, member in enumerate(members)]
            return getattr(kind, "_make", tuple)(spelled)
        case ("constant", _, value):
            constants[path] = value
            return "constexpr"
        case ("map" | "pointer", dtype, _) if dtype not in _ELEMENTS:
            raise TypeError(f"a Triton kernel cannot take a {dtype} tensor; view it as a dtype of the same size")
        case ("map", dtype, block) if not gluon:  # The compiler chooses the layout.
            return f"tensordesc<{_ELEMENTS[dtype]}{list(block)}>"
        case ("map", dtype, block):
            layout = NVMMASharedLayout.get_default_for(list(block), triton.language.str_to_ty(_ELEMENTS[dtype], None))
            return f"tensordesc<{_ELEMENTS[dtype]}{list(block)},{layout!r}>"
        case (kind, element, multiple_of):
            if multiple_of > 1:
                hints[path] = [["tt.divisibility", multiple_of]]
            return f"*{_ELEMENTS[element]}" if kind == "pointer" else f"i{element}"
    return "fp32"


def _source(variant: Variant) -> ASTSource:
    kernel = variant.kernel
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            f"the kernel is a {type(kernel).__name__}; expected a CudaKernel, or a @triton.jit or @gluon.jit "
            "function without autotune or heuristics"
        )
    types = dict(zip(kernel.arg_names, variant.arguments[2:], strict=False))
    types |= {name: ("constant", kind, value) for name, kind, value in variant.constants}
    repeated = len(variant.arguments[2:]) + len(variant.constants) != len(types)
    for parameter in kernel.params:
        if parameter.name in types:
            if parameter.is_constexpr and parameter_codes(types[parameter.name]):
                raise TypeError(f"{parameter.name} of {kernel.__name__} is a constexpr; give it as a keyword")
        elif parameter.has_default and (parameter.is_constexpr or parameter.default is None):
            default = parameter.default
            default = default.value if isinstance(default, triton.language.constexpr) else default
            types[parameter.name] = ("constant", type(default), default)
    if repeated or types.keys() != set(kernel.arg_names):
        raise TypeError(f"{kernel.__name__} takes ({', '.join(kernel.arg_names)}); got ({', '.join(types)})")
    constants: dict[Any, Any] = {}
    hints: dict[Any, Any] = {}
    signature = {
        name: _signature(types[name], (i,), constants, hints, kernel.is_gluon())
        for i, name in enumerate(kernel.arg_names)
    }
    for parameter in kernel.params:
        declared, given = parameter.annotation_type, signature[parameter.name]
        if declared and given in ("i32", "i64", "fp32") and declared != given and (declared, given) != ("i32", "i64"):
            raise TypeError(
                f"{parameter.name} of {kernel.__name__} is annotated as {declared}, but its argument is {given}; "
                "pass Int(value, bits=64) for an i64, or drop the annotation and cast in the kernel"
            )
    return (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)


@functools.cache
def _compiler_identity() -> tuple[Any, ...]:
    """Sizes tell builds of one version apart without reading them, and hold no path or date."""
    assemblers = sorted(Path(triton.__file__).parent.glob("backends/nvidia/bin/ptxas*"))
    chosen = [os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")]
    files = [
        libtriton.__file__,
        *assemblers,
        *filter(None, chosen),
        *filter(None, [triton.knobs.nvidia.libdevice_path]),
    ]
    return triton.__version__, [os.path.getsize(file) for file in files if os.path.exists(file)]


def _options(variant: Variant) -> dict[str, Any]:
    return {
        "num_warps": variant.num_warps,
        "num_stages": variant.num_stages,
        "num_ctas": variant.num_ctas,
        "maxnreg": variant.maxnreg,
        "enable_fp_fusion": triton.knobs.language.default_fp_fusion,
        "ptx_options": triton.knobs.nvidia.ptxas_options,
        "sanitize_overflow": False,  # Its checks only take effect in debug builds, yet slow every compile.
    }


def identity(variant: Variant, arch: int) -> str:
    """Text that differs whenever the binary may: source with its helpers, types, options and compiler."""
    source = _source(variant)
    knobs = sorted(libtriton.get_cache_invalidating_env_vars().items()), triton.knobs.runtime.override_arch
    code = kernel_text(variant.kernel, *source.constants.values())
    kernel = code, source.signature, list(source.constants), source.attrs
    return repr((kernel, _options(variant), arch, _compiler_identity(), knobs))


def compile_stages(
    variant: Variant, arch: int, texts: dict[str, str] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what each stage of the compiler made, by name, and the metadata that they recorded.

    A stage rewrites the module of the one before it, so `texts` is given each as it stood.
    """
    source, target = _source(variant), GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    options = backend.parse_options(_options(variant))
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    metadata = {"target": target, **options.__dict__}
    for name, lower in stages.items():
        stages[name] = module = lower(module, metadata)
        if texts is not None and not isinstance(module, bytes):
            texts[name] = str(module)
    return stages, metadata


def compile_for_launcher(variant: Variant, gfx: str | None = None) -> Any:
    """A kernel in Triton's own cache, with its own launcher: for the current GPU, or for the AMD GPU `gfx`."""
    source = _source(variant)
    key = source.hash() + kernel_text(variant.kernel, *source.constants.values())
    source.hash = lambda: hashlib.sha256(key.encode()).hexdigest()
    return triton.compile(source, gfx and GPUTarget("hip", gfx, 64), _options(variant))


def source(variant: Variant) -> str:
    return variant.kernel.src


def listings(variant: Variant, arch: int) -> dict[str, str]:
    """The text of each stage of the compiler, by name."""
    texts: dict[str, str] = {}
    compile_stages(variant, arch, texts)
    return texts


def compile_binary(variant: Variant, arch: int) -> Binary:
    takes_maps = any(leaf[0] == "map" for leaf in leaves(variant.arguments))
    if arch < 90 and (takes_maps or variant.num_ctas > 1):
        feature = "a TensorMap" if takes_maps else "num_ctas"
        raise NotImplementedError(f"{variant.kernel.__name__} has {feature}, which needs sm_90 or newer; got sm_{arch}")
    stages, metadata = compile_stages(variant, arch)
    name = metadata["name"]
    if metadata["global_scratch_size"]:
        raise NotImplementedError(f"{name} makes tensor descriptors on the device; pass a TensorMap")
    refuse_map_reductions(name, stages["ptx"])
    maps = [(list(meta["block_size"]), meta["swizzle"]) for meta in metadata["tensordesc_meta"] or ()]
    return Binary(name, stages["cubin"], 32 * metadata["num_warps"], metadata["shared"], maps, ctas=variant.num_ctas)
