"""A model in PyTorch's memory as the engine's source. It is read, and freed, a tensor at a time."""

import ctypes
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from shardwise import _core
from shardwise.checkpoints.tensors import TORCH_TYPE_NAMES, StoredTensor, View, dense_strides
from shardwise.checkpoints.views import Lookup, canonical_views, whole_tensors
from shardwise.compat.anatomy import Anatomy, own_tensors
from shardwise.errors import ConfigError

_TRIM_BYTES = 32 << 20
_LARGE_BYTES = 128 << 20  # A tensor of this size leaves the GPU before the engine makes room for its slice.


def give_back_memory() -> None:
    """Returns what PyTorch's and the C library's allocators have cached to the driver and the system."""
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def require_weights(model: torch.nn.Module, fix: str = "pass checkpoint= to fill the model") -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ConfigError(f"{name} is on the meta device, so it has no values; {fix}")


def _readable(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 or (not dtype.is_floating_point and dtype.itemsize > 1) else dtype


def describe_parameters(anatomy: Anatomy) -> dict[str, StoredTensor]:
    """As dense tensors in memory that is yet to be lent. Names that share a parameter share that memory."""
    memories: dict[int, _core.LentMemory] = {}
    stored = {}
    for name, parameter in anatomy.parameters().items():
        dtype, shape = _readable(parameter.dtype), tuple(parameter.shape)
        memory = memories.setdefault(id(parameter), _core.LentMemory(name, parameter.numel() * dtype.itemsize))
        type_name = TORCH_TYPE_NAMES.get(str(dtype), str(dtype))
        stored[name] = StoredTensor(name, "the model", memory, type_name, shape, dense_strides(shape))
    return stored


@dataclass
class _Loan:
    memory: _core.LentMemory
    stays: bool = False  # To the end, as it is read twice.
    names: list[str] = field(default_factory=list)  # In the model.
    unread: set[str] = field(default_factory=set)  # Canonical names.
    lent: torch.Tensor | None = None


class LiveWeights:
    """It holds no parameter itself, so each is freed as soon as the model lets go of it."""

    def __init__(self, anatomy: Anatomy) -> None:
        require_weights(anatomy.model)
        self._anatomy = anatomy
        stored = describe_parameters(anatomy)
        lookup = Lookup(anatomy.family, anatomy.spec, stored)
        tokens, head = (lookup.find(lookup.names(name)) for name in ("tokens.weight", "head.weight"))
        if tokens and head:
            anatomy.spec.tied_head = tokens.storage is head.storage
        views = canonical_views(anatomy.family, anatomy.spec, stored)
        self.tensors = whole_tensors(views)
        quantizes = anatomy.spec.quantization != _core.WeightFormat.dense  # That weighs the head by the final norm.
        scales = (name for name in anatomy.spec.quantized_tensors() if name.endswith(".scales"))
        views |= {name: views[name.removesuffix("scales") + "weight"] for name in scales}  # Made from the same values.
        self._loans = self._plan_loans(stored, views, ["final_norm.weight"] if quantizes else [])
        self._open: list[_Loan] = []
        self._untrimmed = 0
        self.has_released = False

    @staticmethod
    def _plan_loans(
        stored: dict[str, StoredTensor], views: dict[str, View], read_twice: Sequence[str]
    ) -> dict[str, _Loan]:
        loans: dict[_core.Storage, _Loan] = {}
        for canonical, view in views.items():
            assert isinstance(view.tensor.storage, _core.LentMemory)
            loan = loans.setdefault(view.tensor.storage, _Loan(view.tensor.storage))
            loan.unread.add(canonical)
            loan.stays |= canonical in read_twice
        for name, tensor in stored.items():
            if tensor.storage in loans:
                loans[tensor.storage].names.append(name)
        return {canonical: loans[view.tensor.storage] for canonical, view in views.items()}

    def hand_over(self, kept: Sequence[str] = ()) -> _core.HandOver:
        """What the engine needs to know beforehand. The memory of the parameters in `kept` stays taken."""
        digest = hashlib.sha256()
        for loan in self._loans.values():
            values = self._anatomy.weight(loan.names[0]).detach()
            digest.update(values[len(values) // 2].flatten()[:16].float().cpu().numpy().tobytes())
        released = Counter(bytes_by_device(self._anatomy)) - Counter(bytes_by_device(self._anatomy, kept))
        return _core.HandOver(dict(released), digest.hexdigest())

    def lend(self, canonical: Sequence[str], *, release: bool) -> None:
        """Lends what these tensors are read from. With `release`, those that have been read leave the model."""
        wanted = [self._loans[name] for name in canonical]
        for loan in self._open:
            if not any(loan is other for other in wanted):
                loan.memory.take_back()
                loan.lent = None
                if release and not loan.unread and not loan.stays:
                    self._release(loan)
        if release and not wanted:  # The end. The engine sizes its cache next.
            give_back_memory()
        self._open = list({id(loan): loan for loan in wanted}.values())
        for loan in self._open:
            loan.unread.difference_update(canonical)
            if loan.lent is None:
                parameter = self._anatomy.weight(loan.names[0])
                loan.lent = parameter.detach().to("cpu", _readable(parameter.dtype)).contiguous()
                loan.memory.lend(loan.lent.view(-1).view(torch.uint8).numpy())
                if release and parameter.is_cuda and parameter.nbytes >= _LARGE_BYTES:
                    self.has_released = True
                    parameter.data = loan.lent
                    give_back_memory()

    def _release(self, loan: _Loan) -> None:
        self.has_released = True
        parameter = self._anatomy.weight(loan.names[0])
        self._untrimmed += parameter.nbytes
        for name in loan.names:
            owner, _, attribute = name.rpartition(".")
            setattr(self._anatomy.model.get_submodule(owner), attribute, _emptied(parameter, None, parameter.dtype))
        del parameter
        if self._untrimmed >= _TRIM_BYTES:
            give_back_memory()
            self._untrimmed = 0


def bytes_by_device(anatomy: Anatomy, names: Iterable[str] | None = None) -> dict[str, int]:
    """What these parameters take now; by default all that the engine replaces."""
    sizes: Counter[str] = Counter()
    for parameter in {anatomy.weight(name) for name in (anatomy.parameters() if names is None else names)}:
        sizes[str(parameter.device)] += parameter.nbytes
    return dict(sizes)


def _emptied(tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype) -> torch.Tensor:
    """It keeps what loops over parameters filter by, so that they reach a write and are refused."""
    empty = torch.empty(
        0, *tensor.shape[1:], device=device, dtype=dtype if tensor.is_floating_point() else tensor.dtype
    )
    return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty


def empty_out(anatomy: Anatomy, device: torch.device, dtype: torch.dtype) -> None:
    """Leaves tensors without elements, which still tell transformers the model's device and type."""
    for module in anatomy.modules().values():
        for name, tensor in () if anatomy.keeps_additions(module) else own_tensors(module):
            setattr(module, name, _emptied(tensor, device, dtype))
