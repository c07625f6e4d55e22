"""What a checkpoint's files say of its layers. The loader goes by the config, and casts whatever it finds."""

from collections.abc import Sequence
from typing import Any

from safetensors import safe_open
from torch import nn

from ..nn._selection import sensitive_layers


class Stored:
    """The headers of safetensors files. A layer that the loader renames, or a file of another kind, stays unknown."""

    def __init__(self, model: Any, files: Sequence[str]) -> None:
        self.model, self.prefix = model, model.base_model_prefix + "."
        self.dtypes: dict[str, str] = {}
        for path in [path for path in files if str(path).endswith(".safetensors")]:
            with safe_open(path, "pt") as file:
                keys = file.keys()
                self.dtypes |= {key: file.get_slice(key).get_dtype() for key in keys}
        self.scaled = {key.rpartition(".")[0] for key in self.dtypes if "scale" in key.rpartition(".")[2]}

    def _find(self, name: str) -> str | None:
        """The files' name for a module with a weight."""
        names = name, self.prefix + name, name.removeprefix(self.prefix)
        return next((each for each in names if each + ".weight" in self.dtypes), None)

    def float_layers(self) -> dict[str, nn.Module]:
        """The linear layers that the files hold unquantised, and the heads that they lack."""
        words = {word for key in self.dtypes for word in key.split(".")}
        heads = sensitive_layers(self.model) if self.dtypes else set()
        if not getattr(self.model.config, "tie_word_embeddings", False):  # Then it is there, under some name.
            heads.discard(self.model.get_output_embeddings())

        def is_float(name: str, layer: nn.Module) -> bool:
            if (found := self._find(name)) is not None:
                return self.dtypes[found + ".weight"] in ("BF16", "F16", "F32") and found not in self.scaled
            return layer in heads and not name.startswith(self.prefix) and name.partition(".")[0] not in words

        return {name: x for name, x in self.model.named_modules() if type(x) is nn.Linear and is_float(name, x)}

    def check_fp8_is_expected(self) -> None:
        """Refuse scaled FP8 data for a weight that would hold it as real values."""
        for name, module in self.model.named_modules():
            weight, found = module._parameters.get("weight"), self._find(name)
            holds_floats = weight is not None and weight.itemsize > 1 and "compute_dtype" not in vars(module)
            if holds_floats and found in self.scaled and self.dtypes[f"{found}.weight"].startswith("F8"):
                raise ValueError(
                    f"the checkpoint has {found}.weight in FP8; expected floats, since that layer is among the "
                    "modules_to_not_convert of its quantization_config, or cannot hold FP8 data"
                )
