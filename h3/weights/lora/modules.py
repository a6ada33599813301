"""What a LoRA file holds for one layer, or for one of Q, K and V: checked from the header, then read."""

import math
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import torch
from torch import Tensor

from ...base.reporting import H3Error
from ..tensor_files import StoredTensor
from .metadata import StatedAlpha
from .patch import Dense, Hadamard, Kronecker, LowRank, Part, RowRun, Term

Shape = tuple[int, ...]


class Form(str, Enum):
    """The form in which a LoRA file holds a change to a weight. The values are the kinds in `h3 inspect`."""

    LORA = "lora"
    LOKR = "lokr"
    LOHA = "loha"
    DIFF = "diff"
    SET = "set_weight"


# How the roles of each form's tensors begin.
_ROLES = {
    Form.LORA: ("down", "up"),
    Form.LOKR: ("lokr",),
    Form.LOHA: ("hada",),
    Form.DIFF: ("diff",),
    Form.SET: ("set_weight",),
}
_NEEDS = {
    Form.LORA: "a down (A) and an up (B) matrix of one rank",
    Form.LOKR: "lokr_w1 and lokr_w2, each whole or as a pair of one rank",
    Form.LOHA: "two pairs of matrices that give one shape",
    None: "a LoRA's matrices or a bias",
}
_BIASES = "bias", "set_bias", "bias_up"
_INTEGERS = "alpha", "shape"  # the roles that may be


@dataclass(frozen=True, eq=False)
class StoredModule:
    name: str
    third: int | None = None  # which of Q, K and V it is, if only one
    is_value_first: bool = False  # a SwiGLU's value comes before its gate
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by role

    @property
    def form(self) -> Form | None:
        """The form of the module's change to the weight (LoRA, LoKr and so on), or None for a bias alone."""
        return min(self._forms(), default=None)

    @property
    def kinds(self) -> set[str]:
        if self.form is None:
            return {Form.SET.value if "set_bias" in self.tensors else Form.DIFF.value}
        if "magnitude" not in self.tensors:
            return {self.form.value}
        return {"dora", self.form.value} if self.form in (Form.LOKR, Form.LOHA) else {"dora"}

    @property
    def is_plain(self) -> bool:
        return self.tensors.keys() <= {"down", "up", "alpha", "bias"}

    @property
    def has_bias(self) -> bool:
        return any(role in self.tensors for role in _BIASES)

    @property
    def may_add_rows(self) -> bool:
        return (self.form is Form.SET or "shape" in self.tensors) and "magnitude" not in self.tensors

    @property
    def rank(self) -> int:
        """The LoRA module's rank, which its alpha is divided by, or 0 if it has no low-rank factor."""
        roles = "down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b"
        return next((self.tensors[role].shape[0] for role in roles if role in self.tensors), 0)

    @property
    def shape(self) -> Shape:
        """The shape of the weight that the LoRA module changes: one size for a norm, or for a bias alone."""
        return self._weight_shape() or (self._bias_size(),)

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int | None:
        return self.shape[1] if len(self.shape) > 1 else None

    def check(self, path: Path) -> None:
        found = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in self.tensors.items())
        if len(self._forms()) > 1 or sum(role in self.tensors for role in _BIASES) > 1:
            raise H3Error(
                f"{path} changes {self.name} twice: it has {found}. Use the files that it was merged from."
            )
        if any(len(tensor.shape) > 3 for tensor in self.tensors.values()):
            raise H3Error(
                f"In {path}, {self.name} is a convolution, which H3's diffusion model lacks: it has {found}. "
                "Use a LoRA that was trained on MiniMax H3."
            )
        if not self._is_whole():
            raise H3Error(
                f"In {path}, {self.name} needs {_NEEDS.get(self.form, 'one matrix')}, with any bias or "
                f"magnitude to match, but has {found}. The file is damaged: download or export it again."
            )
        for role, tensor in self.tensors.items():
            if not role.endswith(_INTEGERS) and not tensor.dtype.is_floating_point:
                raise H3Error(f"In {path}, {self.name} is stored as {tensor.dtype}. Use an unquantised LoRA.")

    def read(self) -> dict[str, Tensor]:
        """Reads the module's tensors by role. float8 is widened, since it has few operations."""
        tensors = {role: stored.read() for role, stored in self.tensors.items()}
        return {role: tensor.bfloat16() if tensor.itemsize == 1 else tensor for role, tensor in tensors.items()}

    def scale(self, tensors: dict[str, Tensor], stated: StatedAlpha | None) -> float:
        if "alpha" in tensors:  # LyCORIS writes one for a LoKr of two whole factors too, and does not use it
            return tensors["alpha"].item() / self.rank if self.rank else 1.0
        if stated is None or self.form in (None, Form.DIFF, Form.SET):
            return 1.0
        return stated.scale(self.name, self.rank)

    def read_part(self, runs: tuple[RowRun, ...], stated: StatedAlpha | None) -> Part:
        tensors = self.read()
        magnitude = tensors.get("magnitude")
        if magnitude is not None and magnitude.ndim == 1:
            magnitude = magnitude[:, None]
        return Part(
            runs,
            self._term(tensors),
            self.scale(tensors, stated),
            self.form is Form.SET,
            magnitude,
            _bias(tensors),
            "set_bias" in tensors,
        )

    def _term(self, tensors: dict[str, Tensor]) -> Term | None:
        def pair(name: str) -> LowRank:
            return LowRank(tensors[f"{name}_a"], tensors[f"{name}_b"])

        def factor(name: str) -> Dense | LowRank:
            return Dense(tensors[name]) if name in tensors else pair(name)

        match self.form:
            case None:
                return None
            case Form.LORA:
                return LowRank(tensors["up"], tensors["down"])
            case Form.LOHA:
                return Hadamard(pair("hada_w1"), pair("hada_w2"))
            case Form.LOKR:
                outer = factor("lokr_w1").rows(slice(None), torch.empty(0, dtype=torch.float32, device="cpu"))
                return Kronecker(outer, factor("lokr_w2"))
        return Dense(tensors[self.form.value].reshape(self.outputs, -1))

    def _forms(self) -> set[Form]:
        return {form for form, starts in _ROLES.items() for role in self.tensors if role.startswith(starts)}

    def _is_whole(self) -> bool:
        shapes = {role: tensor.shape for role, tensor in self.tensors.items()}
        weight = self._weight_shape()
        has_scalars = all(math.prod(shape) == 1 for role, shape in shapes.items() if role.endswith("alpha"))
        if any(role.startswith("bias_") for role in shapes) and not self._pair("bias_up", "bias_down"):
            return False
        if self.form is None:
            return has_scalars and self._bias_size() > 0 and "magnitude" not in shapes
        if not weight or (self.has_bias and self._bias_size() != weight[0]):
            return False
        magnitudes = [weight[:1], (weight[0], 1), (1, weight[-1])] if self.form is not Form.SET else []
        return has_scalars and ("magnitude" not in shapes or shapes["magnitude"] in magnitudes)

    def _bias_size(self) -> int:
        return next((math.prod(self.tensors[role].shape) for role in _BIASES if role in self.tensors), 0)

    def _weight_shape(self) -> Shape:
        """Returns the shape of the weight that the LoRA module's tensors make, or () if they make none."""
        match self.form:
            case None:
                return ()
            case Form.LORA:
                return self._pair("up", "down")
            case Form.LOHA:
                first, second = (self._pair(f"hada_w{n}_a", f"hada_w{n}_b") for n in "12")
                return first if first == second else ()
            case Form.LOKR:
                outer, inner = (self._factor(f"lokr_w{n}") for n in "12")
                return (outer[0] * inner[0], outer[1] * inner[1]) if len(outer) == len(inner) == 2 else ()
        shape = self.tensors[self.form.value].shape
        return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape  # a stack of heads

    def _factor(self, role: str) -> Shape:
        if role not in self.tensors:
            return self._pair(f"{role}_a", f"{role}_b")
        return () if f"{role}_b" in self.tensors else self.tensors[role].shape

    def _pair(self, left: str, right: str) -> Shape:
        up, down = (self.tensors[role].shape if role in self.tensors else () for role in (left, right))
        return (up[0], down[1]) if len(up) == len(down) == 2 and up[1] == down[0] > 0 else ()


def _bias(tensors: dict[str, Tensor]) -> Tensor | None:
    if "bias_up" in tensors:
        scale = tensors["bias_alpha"].item() / len(tensors["bias_down"]) if "bias_alpha" in tensors else 1
        return scale * (tensors["bias_up"].float() @ tensors["bias_down"].float()).flatten()
    return next((tensors[role].flatten() for role in _BIASES if role in tensors), None)
