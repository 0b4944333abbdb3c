"""An embedding's weight: a parameter that knows its table, and so which id each row belongs to."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._tables.saved_format import loader
from . import _initializers
from ._table import Entries, Settings, Table

Function = Callable[..., Any]

_SAVED_DIGEST = "pinion_ids_digest"  # an attribute of a copy that has been pickled
# The `ids_checksum` beside each `weight` of a state_dict, which is a plain tensor.
checksums = WeakIdKeyDictionary()


class EmbeddingWeight(Tensor):
    """The parameter, an alias of it from `.data` or `.detach()`, or a copy made element by element.

    The parameter is an `nn.Parameter` by `isinstance`, as any subclass of `Tensor` may be.
    """

    _table: Table | None = None  # of the parameter and its aliases
    _digest: int | None = None  # of the ids that an alias or a copy was made with
    _is_computed = False  # whether arithmetic or a fill has made a copy differ from the rows

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """For tools that rebuild a parameter from its type. A tensor alone has no ids."""
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    @_compat.traced_only_inline
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            weights = [each for each in (*args, *kwargs.values()) if isinstance(each, cls)]
            if any(each is not weights[0] for each in weights):
                _compat.break_graph()  # so that their ids are compared
            with _compat.without_torch_function():
                return func(*args, **kwargs)
        name, handler = _handler_of(func)
        # Another subclass must see the call too, and tracers take no class that they do not know.
        if handler is not _call and (len(types) > 1 or _compat.has_tracing_mode()):
            with _compat.without_torch_function(), _compat.outside_tracing():
                args, kwargs = _compat.replace_tensors(cls, _plain_rows, (args, kwargs))
            return func(*args, **kwargs)
        with _compat.without_torch_function():
            caller = sys._getframe(1)
            if name == _READ_GRADIENT:
                _settle_gradient_for(caller, args[0])
            table = (
                _table_behind(args[0]) if args and caller.f_code in _initializers.CALLERS else None
            )
            answer = table and _initializers.answer(
                table, args[0], name, caller, lambda: func(*args, **kwargs)
            )
            return handler(func, name, args, kwargs) if answer is None else answer

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The parameter is saved with its ids, and any other so that it loads without Pinion."""
        if (table := table_of(self)) is not None:
            settings, entries = tuple(table.settings), table.core.save()
            return load_weight, (settings, entries, self.requires_grad, table.is_shared)
        with _compat.without_torch_function():
            plain = self.detach().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, plain.requires_grad)
        vars(plain)[_SAVED_DIGEST] = self._digest
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (table := table_of(self)) is None:
            copy = self.detach().clone().requires_grad_(self.requires_grad)
            is_parameter = isinstance(self, torch.nn.Parameter)
            return torch.nn.Parameter(copy, copy.requires_grad) if is_parameter else copy
        entries = table.core.save()
        rows = {"weight": entries["weight"].clone()}
        return load_weight(table.settings, entries | rows, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _compat.without_torch_function():
            plain = self.detach().requires_grad_(self.requires_grad)
        return "Parameter containing:\n" * isinstance(self, torch.nn.Parameter) + repr(plain)


_compat.guard_shapes_in_optimizers(EmbeddingWeight)


def table_of(tensor: Any) -> Table | None:
    """None unless this is the parameter itself."""
    is_parameter = type(tensor) is EmbeddingWeight and tensor._digest is None
    return tensor._table if is_parameter else None


def give_table(parameter: Tensor, settings: Settings, entries: Entries | None) -> Table:
    """Makes a parameter an embedding's weight, in place. `entries` are its ids."""
    with _compat.without_torch_function():
        own = None if entries is None else entries | {"weight": parameter.detach()}
    table = Table(settings, parameter, own)
    parameter.__class__ = EmbeddingWeight
    vars(parameter).update(_table=table, _digest=None)
    _compat.mark_as_parameter(parameter)
    return table


@loader
def load_weight(
    settings: Any, entries: Entries, requires_grad: bool, may_be_shared: bool = True
) -> torch.nn.Parameter:
    """Uses the memory of `entries["weight"]`."""
    with _compat.without_torch_function():
        parameter = torch.nn.Parameter(entries["weight"].detach(), requires_grad)
    give_table(parameter, Settings(*settings), entries).is_shared &= may_be_shared
    return parameter


def check_same_ids(name: str, tensors: Any) -> None:
    known = [
        each
        for each in tensors
        if type(each) is EmbeddingWeight
        or (isinstance(each, Tensor) and (hasattr(each, _SAVED_DIGEST) or each in checksums))
    ]
    if len(set(map(id, known))) > 1 and len(set(map(_digest_of, known)) - {None}) > 1:
        raise RuntimeError(
            f"{name}: the rows of these two embedding weights belong to different ids. Call "
            "`target.follow(source)` on the modules first, which gives one the other's ids, and "
            "take `.data` or any copy after that. A copy without a module cannot follow: "
            "average with torch.optim.swa_utils.AveragedModel, or set `growing = False`. "
            "If the rows need not match, use `tensor.as_subclass(torch.Tensor)`"
        )


def forget_ids(tensor: Any) -> bool:
    """For a tensor that follows the table's rows. Returns whether it was a copy of them."""
    was_copy = _is_copy(tensor)
    if table_of(tensor) is None and (
        type(tensor) is EmbeddingWeight or hasattr(tensor, _SAVED_DIGEST)
    ):
        tensor.__class__ = Tensor
        vars(tensor).clear()
    return was_copy


def _digest_of(tensor: Any) -> int | None:
    if (table := table_of(tensor)) is not None:
        return table.core.digest()
    if (bits := checksums.get(tensor)) is not None:
        return sum(int(bit != 0) << place for place, bit in enumerate(bits.tolist()))
    return vars(tensor).get("_digest", vars(tensor).get(_SAVED_DIGEST))  # type: ignore[no-any-return]


def _table_behind(tensor: Any) -> Table | None:
    """The table whose present rows these are."""
    table = tensor._table if type(tensor) is EmbeddingWeight else None
    if table is None or (weight := table.weight()) is None:
        return None
    if weight is tensor:
        return table
    places = {(each.data_ptr(), each.dtype, each.device) for each in (weight, tensor)}
    return table if len(places) == 1 and tensor._digest == table.core.digest() else None


def _tagged(result: Any, table: Table | None, digest: int | None, is_computed: bool = False) -> Any:
    if type(result) is Tensor and digest is not None:
        result.__class__ = EmbeddingWeight
        vars(result).update(_table=table, _digest=digest, _is_computed=is_computed)
    return result


def _plain_rows(weight: EmbeddingWeight) -> Tensor:
    if (table := table_of(weight)) is None:
        return weight.as_subclass(Tensor)
    return table.core.rows(differentiable=True)[0]


def _operands(args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    for each in (*args, *kwargs.values()):
        yield from each if type(each) in (list, tuple) else (each,)


# Each handler takes the function, its name, and its arguments.


def _call(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _read(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under autograd, a function gets the rows as they are now, whatever ids come later."""
    if not torch.is_grad_enabled() or _compat.in_functorch():  # which refuses nodes from C++
        return func(*args, **kwargs)
    originals = {}

    def substitute(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(substitute, value))
        if table_of(value) is None or not value.requires_grad:
            return value
        rows = _plain_rows(value)
        originals[id(rows)] = value
        return rows

    own_args, own_kwargs = substitute(args), {key: substitute(v) for key, v in kwargs.items()}
    result = func(*own_args, **own_kwargs)
    return originals.get(id(result), result)


def _operator(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """As a compiled graph calls it. PyTorch 2.11 takes no subclass there but a parameter."""

    def plain(each: EmbeddingWeight) -> Tensor:
        return each if table_of(each) else _plain_rows(each)

    if name.startswith("_foreach_"):  # Dynamo shows these to no subclass while it traces
        _check_groups(name, args, kwargs)
    return _read(func, name, *_compat.replace_tensors(EmbeddingWeight, plain, (args, kwargs)))


def _alias(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> Any:
    (weight,) = _operands(args, kwargs)
    if (table := table_of(weight)) is None:
        return _tagged(func(weight), weight._table, weight._digest, weight._is_computed)
    rows, digest = table.core.rows(differentiable=False)
    return _tagged(func(rows), table, digest)


def _assign(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> None:
    check_same_ids("data", args)
    if (table := table_of(args[0])) is None or _compat.in_backward():
        func(*args)
        return
    is_alike = (args[0].dtype, args[0].device) == (args[1].dtype, args[1].device)
    if is_alike and not _is_copy(args[1]):
        _initializers.refuse_if_lost(table, "assigning to `.data`")
    table.core.replace_rows(lambda: func(*args))
    if is_alike:
        table.note_refill()


def _set_gradient(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> None:
    forget_ids(args[-1])
    func(*args)
    if (table := table_of(args[0])) is not None:
        table.core.drop_gradient()


def _settle_gradient_for(caller: FrameType, weight: Tensor) -> None:
    """The libraries that clip, unscale, move and clear gradients see a fused one too."""
    while caller.f_code.co_name == "__torch_function__" and caller.f_back is not None:  # a mode's
        caller = caller.f_back
    table = table_of(weight)
    if table is not None and _USES_GRADIENTS.match(caller.f_globals.get("__name__", "")):
        table.core.settle_gradient(is_sparse=True)


def _share(func: Function, _: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if (table := _table_behind(args[0])) is not None:
        table.is_shared = True
    return func(*args, **kwargs)


def _is_copy(tensor: Any) -> bool:
    return type(tensor) is EmbeddingWeight and not tensor._is_computed


def _elementwise(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = list(_operands(args, kwargs))[: 1 if _COPIES.fullmatch(name) else None]
    check_same_ids(name, operands)
    return _inherit_ids(_read(func, name, args, kwargs), operands, name)


def _inherit_ids(result: Any, operands: Any, name: str) -> Any:
    """Only if each matrix has ids: a sum with a gradient, which may become state, gets none."""
    matrices = [each for each in operands if isinstance(each, Tensor) and each.dim() == 2]
    has_ids = all(
        type(each) is EmbeddingWeight and each.shape == getattr(result, "shape", None)
        for each in matrices
    )
    if not (matrices and has_ids):
        return result
    is_computed = not (_COPIES.fullmatch(name) and _is_copy(matrices[0]))
    return _tagged(result, None, _digest_of(matrices[0]), is_computed)


def _check_groups(name: str, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, ...]]:
    """Returns the operands of each operation in a call that takes lists."""
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    groups = list(zip(*lists, strict=False))
    for group in groups:
        check_same_ids(name, group)
    return groups


def _for_each(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    groups = _check_groups(name, args, kwargs)
    if name.endswith("_"):
        return func(*args, **kwargs)
    results = _read(func, name, args, kwargs)
    return type(results)(map(_inherit_ids, results, groups, [name] * len(groups)))


def _write(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    target = args[0] if args else kwargs.get("tensor")
    others = [*args[1:], *(value for key, value in kwargs.items() if key != "tensor")]
    source = others[-1 if name == "__setitem__" else 0] if others else None
    is_whole_copy = name == "copy_" or (name == "__setitem__" and _selects_all(args[1]))
    if type(target) is EmbeddingWeight and target._table is None:  # a copy
        if is_whole_copy and type(source) is EmbeddingWeight and source.shape == target.shape:
            vars(target).update(_digest=_digest_of(source), _is_computed=source._is_computed)
        elif name in _initializers.DISTRIBUTIONS:
            target._is_computed = True
    if not _names_its_rows(name, args):
        check_same_ids(name, (target, *others))
    if (table := _table_behind(target)) is not None:
        if isinstance(source, Tensor) and source.dim() == 2 and (is_whole_copy or name == "add_"):
            table.note_refill(is_sum=not is_whole_copy)
        own = ("copy_", [source], {}) if is_whole_copy else (name, args[1:], kwargs)
        if not _is_copy(source) and _initializers.apply(table, target, *own):
            return target
    return func(*args, **kwargs)


def _selects_all(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(part is Ellipsis or (type(part) is slice and part == slice(None)) for part in parts)


def _names_its_rows(name: str, args: Any) -> bool:
    """As in `a[a.find(b.keys())] = b`, where the caller has matched the ids."""
    if name == "__setitem__":
        first = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        return not _selects_all(first)
    return name.startswith(("index_", "scatter_"))


_READ_GRADIENT = "reading grad"
# By a module's name. PyTorch's private modules, such as the compiler's, only inspect parameters.
_USES_GRADIENTS = re.compile(
    r"torch\.[a-z]|(accelerate|lightning|lightning_fabric|pytorch_lightning|timm|torchrec|transformers)\."
)
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
# These need the parameter itself, or are frequent and compute nothing.
_DIRECT = re.compile(
    r"backward|grad|register_\w+|retain_grad|requires_grad_|(expand|view)_as"
    r"|size|dim|numel|stride|_?is_\w+|storage_offset|data_ptr|element_size|untyped_storage|__len__"
)
_COPIES = re.compile(
    r"clone|contiguous|to|cpu|cuda|pinion|pin_memory|type(_as)?|double|float|half|bfloat16"
    r"|empty_like"  # which is yet to be copied into
)
_ELEMENTWISE = re.compile(
    r"_*r?(add|sub(tract)?|mul(tiply)?|(true_?)?div(ide)?|pow|neg|lerp|addc(mul|div)|where|stack"
    rf"|(max|min)imum|(zeros|ones|full)_like|dist|(mse|l1)_loss|cosine_similarity|{_COPIES.pattern})_*"
)


@functools.lru_cache(maxsize=4096)
def _handler_of(func: Function) -> tuple[str, Callable[[Function, str, Any, Any], Any]]:
    name = getattr(func, "__name__", "")
    if _compat.is_operator(func):
        return name, _operator
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(cast(Any, func).__self__, "__name__", "")
        if attribute == "data":
            return attribute, _alias if name == "__get__" else _assign
        if attribute == "grad":
            return (_READ_GRADIENT, _call) if name == "__get__" else (attribute, _set_gradient)
        return attribute, _read if attribute in _VIEWS else _call
    if operator := re.fullmatch(r"__i(add|sub|mul|(?:true)?div|pow)__", name):
        name = operator[1].removeprefix("true") + "_"
    if name.startswith(("_foreach_", "_fused_")):
        return name, _for_each
    if name in ("detach", "share_memory_"):
        return name, _alias if name == "detach" else _share
    if _DIRECT.fullmatch(name):
        return name, _call
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return name, _write
    return name, _elementwise if _ELEMENTWISE.fullmatch(name) else _read
