"""Decides how each part of a nest gets to another device, and puts the result together.

The caller copies the bytes of most tensors. A tensor that is more than its bytes, such as a sparse
one, is moved by torch, and a mover arrives as its own `to` would deliver it. Since many a `to`
works in place, it is called on a copy of the mover, which holds a *stand-in* for each tensor:

- In a download, the stand-in is the tensor's copy on the host, so its values are as of the call.
  The mover's `to("cpu")` then has only its own records to correct.
- In an upload, the stand-in is an alias, and the mover's `to` does the moving. So whatever the
  mover leaves on the CPU stays there.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from aiotensor._base import _torch
from aiotensor._base.errors import DeviceError
from aiotensor._trees.nest import (
    PLAIN_TENSORS,
    Nest,
    attributes,
    inner_tensors,
    is_jax_array,
    set_attribute,
)
from aiotensor._trees.plans import plan_of
from aiotensor._trees.rebuild import Copier, rebuild, refuse_leftovers
from aiotensor._trees.selection import Graph, is_freely_copied
from aiotensor._trees.state import copies_of_state
from aiotensor._trees.tensors import (
    alias,
    can_stage,
    clone,
    is_parameter,
    link_autograd,
    plain_view,
    with_class_of,
)
from aiotensor._trees.views import Source, sources_of


def plan_move(nest: Nest, device: torch.device, *, snapshot: bool = False) -> "Move":
    """With `snapshot`, the copy on the CPU shares nothing that can be changed with the input."""
    if nest.is_simple and not snapshot:  # the usual case
        sources = [tensor for tensor in nest.leaves if tensor.device != device]
        if all(map(can_stage, sources)):
            return Move(nest, sources)
    # A parameter's copy gets its attributes, such as a master weight or a moving average.
    if snapshot and any(type(x) is torch.nn.Parameter and vars(x) for x in nest.leaves):
        nest = Nest(nest.root, passive=nest.passive, opens_parameters=True)
    return _MoveInSteps(nest, device, snapshot)


class Move:
    """One nest's way to a device: copy the bytes of `sources`, and call `assemble` and `finish`.

    Attributes:
        sources: The tensors whose bytes the caller must copy to the device, each once.
        others: The tensors that `finish` moves. The caller must fence them and keep them alive.
        fetched: The XLA tensors and JAX arrays, whose own back ends copy them to the host.
        collectives: The outputs of collectives, which `finish` reads where they are.
        pinned: By the id of each pinned source, the tensors through which torch may change it.
        has_own_steps: Whether `finish` calls a `to`, and so may block.
    """

    others: Sequence[torch.Tensor] = ()
    fetched: Sequence[Any] = ()
    collectives: Sequence[torch.Tensor] = ()
    pinned: Mapping[int, list[torch.Tensor]] = {}
    has_own_steps = False

    def __init__(self, nest: Nest, sources: list[torch.Tensor]) -> None:
        self.sources = sources
        self._nest = nest

    @property
    def has_a_module(self) -> bool:
        return self._nest.has_a_module

    def keep_structure(self) -> None:
        """Makes a later `assemble` see the nest's containers and objects as they are now."""
        nest = self._nest
        root = rebuild(nest, {id(tensor): tensor for tensor in nest.leaves})
        self._nest = Nest(root, passive=nest.passive)

    def assemble(self, copies: Mapping[int, torch.Tensor]) -> None:
        """Copies the nest as it is now, around `copies`, whose values need not be there yet.

        `copies` has a plain tensor on the device for each of `sources`, by that one's id. Call this
        with the user's streams current: it clones on them, and a backward pass will run on them.
        """
        linked = dict(copies)
        for source in self.sources:
            if source.requires_grad:
                linked[id(source)] = link_autograd(source, copies[id(source)], loose=True)
        self._root = rebuild(self._nest, linked)
        del self._nest

    def finish(self, fetched: Mapping[int, Any] = {}) -> Any:
        """Returns the result. Call this once, after the values of the copies have arrived.

        `fetched` has the copies of those leaves, by their ids.
        """
        root = self._root
        del self._root
        return root


class _MoveInSteps(Move):
    """For a snapshot, and for a nest with more than plain tensors in simple holders."""

    def __init__(self, nest: Nest, device: torch.device, snapshot: bool) -> None:
        self._nest = nest
        self._passive = nest.passive
        self._device = device
        self._snapshot = snapshot
        self._is_download = device.type == "cpu"
        self._loose = set() if snapshot else _loose_parameters(nest)
        # The tensors, by the stand-in that each gets. The first have their plain views with them.
        self._by_bytes: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._cloned: list[torch.Tensor] = []
        self._aliased: list[torch.Tensor] = []
        self._moved_by_torch: list[torch.Tensor] = []  # `finish` calls `to` on their stand-ins
        self.others: list[torch.Tensor] = []
        self.collectives: list[torch.Tensor] = []
        self.fetched: list[Any] = [] if nest.is_simple else list(filter(is_jax_array, nest.leaves))
        self._sort_tensors()
        self._choose_sources()
        self.has_own_steps = bool(
            self._movers or self._moved_by_torch or self.fetched or self.collectives
        )
        if not (snapshot or nest.passive):  # a snapshot has values only, as a `deepcopy` has
            replaced = [*self._aliased, *self._cloned, *(tensor for tensor, _ in self._by_bytes)]
            _refuse_hooks(tensor for tensor in replaced if id(tensor) not in self._loose)

    def _sort_tensors(self) -> None:
        nest = self._nest
        tensors = {id(tensor): tensor for tensor in nest.tensors}
        closed = {key for key in tensors.keys() & nest.children if self._moves_its_parts(key)}

        # A node can be both outside the movers and inside one, as an optimizer's parameters are.
        outside = nest.reach([nest.root], closed | nest.movers.keys())
        outermost = [node for key, node in outside.items() if key in nest.movers]
        self._movers = self._with_work_to_do(outermost)
        inside = nest.reach(outermost if self._snapshot else self._movers, closed)
        inner_movers = [node for key, node in inside.items() if key in nest.movers]
        self._inner_movers = list(filter(is_freely_copied, inner_movers))

        # `Module.to` moves the gradients of its parameters too.
        held = [tensors[key] for key in inside if key in tensors and key not in self._loose]
        parameters = filter(is_parameter, held)
        self._grads = [(p, p.grad) for p in parameters if p.is_leaf and p.grad is not None]
        grads = {id(grad): grad for _, grad in self._grads}
        inside |= grads
        tensors |= grads

        for tensor in [tensors[key] for key in outside | inside if key in tensors]:
            is_inside = id(tensor) in inside
            if tensor.device == self._device and not self._snapshot:
                if is_inside and is_parameter(tensor):
                    self._aliased.append(tensor)  # a `to` may set its `data` or its `grad`
            elif self._is_download:
                self._plan_download(tensor)
            else:
                self._plan_upload(tensor, is_inside=is_inside, is_outside=id(tensor) in outside)

    def _moves_its_parts(self, key: int) -> bool:
        """Whether the inner tensors of a tensor subclass are left to it."""
        tensor = self._nest.nodes[key]
        is_copied_by_us = self._is_download and (self._snapshot or not tensor.is_cpu)
        return _torch.is_wrapper(tensor) or not is_copied_by_us

    def _with_work_to_do(self, movers: list[object]) -> list[object]:
        """Returns the movers that hold a tensor to move, or that may only record a device."""
        if not movers:
            return []
        graph, tensors = Graph(self._nest), self._nest.tensors
        hold_any = graph.holders(map(id, tensors))
        hold_misplaced = graph.holders(id(t) for t in tensors if t.device != self._device)
        return [
            mover
            for mover in movers
            if id(mover) in hold_misplaced
            or (id(mover) not in hold_any and is_freely_copied(mover))
        ]

    def _plan_download(self, tensor: torch.Tensor) -> None:
        if _is_collective_output(tensor):
            self.collectives.append(tensor)
        elif _torch.is_xla(tensor):
            self.fetched.append(tensor)
        elif can_stage(view := plain_view(tensor)):
            self._by_bytes.append((tensor, view))
            if not view.is_cpu and type(tensor).to is not torch.Tensor.to:
                self._moved_by_torch.append(tensor)
        else:
            self._cloned.append(tensor)
            self._by_bytes += [(part, part) for part in _pinned_parts(tensor).values()]
            if not view.is_cpu:
                self.others.append(tensor)
                self._moved_by_torch.append(tensor)

    def _plan_upload(self, tensor: torch.Tensor, *, is_inside: bool, is_outside: bool) -> None:
        if _torch.is_xla(tensor):
            self.fetched.append(tensor)
        elif can_stage(tensor) and not is_inside:
            self._by_bytes.append((tensor, tensor))
        else:
            self._aliased.append(tensor)
            self.others.append(tensor)
            # A module moves a parameter's alias in place, so an optimizer beside it stays tied to
            # it. If no mover does that, the tensor still has to arrive where it is outside them.
            if is_outside:
                self._moved_by_torch.append(tensor)

    def _choose_sources(self) -> None:
        views = [view for _, view in self._by_bytes]
        self._source_of = sources_of(views) if self._snapshot else {id(v): Source(v) for v in views}
        sources = {}
        self.pinned: dict[int, list[torch.Tensor]] = {}
        for tensor, view in self._by_bytes:
            source = self._source_of[id(view)].tensor
            if self._is_download and source.is_cpu:
                if not _torch.is_pinned(source):
                    continue  # we clone it ourselves
                # A device may be writing to it, so the caller has to time its copy.
                self.pinned.setdefault(id(source), []).append(tensor)
            sources[id(source)] = source
        self.sources = list(sources.values())
        for wrapper in self._cloned:
            for part in _pinned_parts(wrapper).values():
                self.pinned[id(self._source_of[id(part)].tensor)].append(wrapper)

    def keep_structure(self) -> None:
        same = {id(tensor): tensor for tensor in self._nest.tensors}
        copier = Copier(self._nest, same, movers=self._movers + self._inner_movers)
        self._nest = Nest(copier.copy_root(), passive=self._passive)
        self._follow(copier)

    def assemble(self, copies: Mapping[int, torch.Tensor]) -> None:
        stand_ins = self._make_stand_ins(copies)
        # These stand for themselves until `finish`.
        later = {id(leaf): leaf for leaf in (*self.fetched, *self.collectives)}
        replacements: dict[int, object] = {**stand_ins, **later}
        if self._snapshot:
            replacements |= copies_of_state(self._nest)
        movers = self._movers + self._inner_movers
        copier = Copier(self._nest, replacements, movers=movers, snapshot=self._snapshot)
        self._root = copier.copy_root()
        for tensor in stand_ins.values():  # a subclass's attributes may hold replaced nodes too
            if type(tensor) is not torch.Tensor and not _torch.is_wrapper(tensor):
                for name, value in attributes(tensor).items():
                    set_attribute(tensor, name, copier.copy(value))
        if not self._nest.is_simple:
            self._verify(Nest([self._root], passive=self._passive), stand_ins | later)
        self._follow(copier)
        needs_stream = self._moved_by_torch and not self._is_download
        self._users_stream = _torch.current_stream(self._device.index) if needs_stream else None
        del self._nest, self._by_bytes, self._cloned, self._aliased, self._source_of

    def _follow(self, copier: Copier) -> None:
        """Goes on with the copies of the nodes that later steps need."""
        self._movers = list(map(copier.copy, self._movers))
        self._inner_movers = list(map(copier.copy, self._inner_movers))
        self._moved_by_torch = list(map(copier.copy, self._moved_by_torch))
        self._grads = [(copier.copy(p), copier.copy(grad)) for p, grad in self._grads]

    def _make_stand_ins(self, copies: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns them by the id of the tensor that each stands for."""
        stand_ins = {id(tensor): self._link(tensor, alias(tensor)) for tensor in self._aliased}
        copy_of = dict(copies)
        for tensor, view in self._by_bytes:
            source = self._source_of[id(view)]
            if id(source.tensor) not in copy_of:
                copy_of[id(source.tensor)] = clone(source.tensor)
            copy = source.view_of(copy_of[id(source.tensor)], like=view)
            stand_ins[id(tensor)] = self._link(tensor, with_class_of(tensor, copy))
        for tensor in self._cloned:
            copy = clone(plain_view(tensor))
            if type(copy) is type(tensor):
                for name, part in _pinned_parts(tensor).items():
                    setattr(copy, name, stand_ins[id(part)])
            stand_ins[id(tensor)] = self._link(tensor, with_class_of(tensor, copy))
        return stand_ins

    def _link(self, leaf: object, stand_in: Any) -> Any:
        if stand_in is leaf or not isinstance(leaf, torch.Tensor):  # some wrappers have no alias
            return stand_in
        return link_autograd(leaf, stand_in, loose=id(leaf) in self._loose)

    def _verify(self, copy: Nest, stand_ins: dict[int, torch.Tensor]) -> None:
        """Raises if the copy still gives a tensor of the input, or a new view of one."""
        yet_to_move = set(map(id, stand_ins.values()))
        if not self._is_download:
            yet_to_move.update(copy.reach(list(copy.movers.values())))

        def is_old(tensor: torch.Tensor) -> bool:
            is_misplaced = tensor.device != self._device and id(tensor) not in yet_to_move
            return is_misplaced or stand_ins.get(id(tensor), tensor) is not tensor

        refuse_leftovers(copy, is_old)

    def finish(self, fetched: Mapping[int, Any] = {}) -> Any:
        if self._is_download:  # first, so that nothing stays on the device, whatever a mover does
            moved = {id(leaf): self._link(leaf, fetched[id(leaf)]) for leaf in self.fetched}
            for tensor in self.collectives:
                moved[id(tensor)] = self._link(tensor, self._move_by_torch(tensor, copy=True))
            self._replace(moved | self._move_tensors())
        for parameter, grad in self._grads:
            if grad.dtype != parameter.dtype:  # mixed precision, which torch must be told of
                parameter.grad_dtype = grad.dtype
            parameter.grad = grad
        moved = {id(mover): _call_to(mover, self._device) for mover in self._movers}
        if not self._is_download:  # last, because a mover may have moved one in place
            moved |= self._move_tensors()
        self._replace(moved)
        del self._movers, self._inner_movers, self._moved_by_torch, self._grads
        return super().finish()

    def _move_tensors(self) -> dict[int, object]:
        moved: dict[int, object] = {}
        for tensor in self._moved_by_torch:
            if (copy := self._move_by_torch(tensor)) is not tensor:
                # A backward pass runs on the stream that is current here, which must not be ours.
                with self._users_stream or contextlib.nullcontext():
                    moved[id(tensor)] = link_autograd(tensor, copy)
        return moved

    def _move_by_torch(self, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
        with torch.no_grad():
            return tensor.to(self._device, **options)

    def _replace(self, moved: dict[int, Any]) -> None:
        """Puts each of `moved` in the place of the node with its id."""
        if moved := {key: new for key, new in moved.items() if key != id(new)}:
            copier = Copier(Nest([self._root], passive=self._passive), moved)
            [self._root] = copier.copy_root()
            self._follow(copier)


def _call_to(mover: Any, device: torch.device) -> object:
    """Returns `mover.to(device)`, or the mover itself if its `to` returns nothing."""
    convention = plan_of(type(mover)).to
    assert convention is not None
    # Left to choose, a mover may copy without blocking, and then synchronize the whole device.
    options = {"non_blocking": False} if convention.takes_non_blocking else {}
    try:
        if convention.device_keyword is None:
            moved = mover.to(device, **options)
        else:
            moved = mover.to(**{convention.device_keyword: device}, **options)
    except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, DeviceError):
        raise
    except Exception as error:
        raise TypeError(
            f"cannot move a {type(mover).__name__}, because its own to({str(device)!r}) raised "
            f"{type(error).__name__}: {error}"
        ) from error
    return mover if moved is None else moved


def _loose_parameters(nest: Nest) -> set[int]:
    """Returns the ids of the plain `Parameter`s that no module or optimizer in the nest holds.

    Each moves as through its own `to`, so its gradient gets back to it and its hooks run.
    """
    loose = {id(leaf) for leaf in nest.leaves if type(leaf) is torch.nn.Parameter}
    if not loose:
        return loose
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    owners = [node for node in nest.nodes.values() if issubclass(type(node), kinds)]
    return loose - nest.reach(owners).keys()


def _is_collective_output(tensor: torch.Tensor) -> bool:
    """Whether it is or wraps an `AsyncCollectiveTensor`. Reading one waits for its collective."""
    if type(tensor) in PLAIN_TENSORS:
        return False
    parts = Nest(tensor, passive=True).tensors
    return any(isinstance(part, _torch.collective_type()) for part in parts)


def _pinned_parts(wrapper: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the pinned tensors that a wrapper is made of, such as an offloaded `DTensor`'s."""
    parts = inner_tensors(wrapper).items()
    return {name: part for name, part in parts if can_stage(part) and _torch.is_pinned(part)}


def _refuse_hooks(tensors: Iterable[torch.Tensor]) -> None:
    """A parameter's copy is a new leaf, so the hooks of the original would never run again."""
    for tensor in tensors:
        if is_parameter(tensor) and _torch.has_hooks(tensor):
            raise TypeError(
                f"cannot move a parameter of shape {tuple(tensor.shape)}, because its copy would "
                "lose its gradient hooks: move the module in place, with "
                "`await aiotensor.run_in_worker(module.to, device)`, or add the hooks afterwards"
            )
