"""What `backend` means: when a native kernel runs in place of the XLA function that defines it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jaxopt_kernels._src.backend import library, shards
from jaxopt_kernels._src.backend.automatic_axes import OnAutomaticAxes
from jaxopt_kernels._src.backend.choice import (
    Chooser,
    Context,
    Flat,
    Forms,
    Lowered,
    Operands,
    Result,
    choose,
)
from jaxopt_kernels._src.backend.placement import Layout, Placement, placement_of
from jaxopt_kernels._src.base.types import PyTree

# What a kernel serves: one device; also shards that it is handed; also those that `shards` finds.
ONE_DEVICE = (Layout.WHOLE,)
LOCAL = (*ONE_DEVICE, Layout.MANUAL)
REPLICATED = (*LOCAL, Layout.EXPLICIT)  # Operands that every shard has whole.
BY_LEAF = (*LOCAL, Layout.EXPLICIT, Layout.AUTOMATIC)


def check_backend(backend: str) -> None:
    if backend not in ("auto", "xla", "native"):
        raise ValueError(
            f"backend must be 'auto' or 'xla', or 'native' to require a kernel; got {backend!r}."
        )


def fall_back(backend: str, subject: str, reason: str) -> None:
    """Lets XLA run `subject` instead of a kernel, unless the back end forbids that."""
    if backend == "native":
        raise RuntimeError(
            f"backend='native' cannot run {subject}: {reason} "
            "Pass backend='auto' to let XLA run it."
        )


def use_native(
    backend: str, subject: str, placement: Placement, layouts: Collection[Layout] = ONE_DEVICE
) -> bool:
    """Whether a kernel that serves these layouts may run, as far as tracing can tell."""
    if backend == "xla":
        return False
    if placement.layout not in layouts:
        fall_back(backend, subject, f"its arrays {placement.layout.value}.")
    elif reason := library.why_unavailable():
        fall_back(backend, subject, f"there are no kernels: {reason}")
    else:
        return True
    return False


def call(
    backend: str,
    subject: str,
    kernel: Callable[..., Result],
    xla: Callable[..., Result],
    *args: PyTree,
    layouts: Collection[Layout] = ONE_DEVICE,
) -> Result:
    """Runs a kernel that takes whole arrays. On a mesh, it would gather them."""
    operands = Operands(args)
    placement = placement_of(operands.arrays)
    if not use_native(backend, subject, placement, layouts):
        return xla(*args)
    return choose(_ByPlatform(backend, subject, placement), kernel, xla, operands)


def call_replicated(
    backend: str,
    subject: str,
    kernel: Callable[..., Result],
    xla: Callable[..., Result],
    *args: PyTree,
) -> Result:
    """Runs a kernel on each shard's own arrays or, on explicit axes, on replicated ones."""
    placement = placement_of(Operands(args).arrays)
    if placement.layout is Layout.EXPLICIT:
        kernel = jax.shard_map(kernel, mesh=placement.mesh, in_specs=jax.P(), out_specs=jax.P())
    return call(backend, subject, kernel, xla, *args, layouts=REPLICATED)


def call_by_leaf(
    backend: str,
    subject: str,
    kernel: shards.Kernel,
    xla: Callable[[PyTree, list[PyTree]], shards.ByLeaf],
    shared: PyTree,
    leaves: list[PyTree],
) -> shards.ByLeaf:
    """Runs a kernel that can take each shard of its leaves where it lies."""
    operands = Operands((shared, leaves))
    placement = placement_of(operands.arrays)
    if not use_native(backend, subject, placement, BY_LEAF):
        return xla(shared, leaves)
    chooser = _ByPlatform(backend, subject, placement)
    if placement.layout is not Layout.WHOLE and not any(
        isinstance(x, jax.core.Tracer) for x in operands.arrays
    ):
        # Only a compiled program reaches the shards, and this one is compiled anew for each call.
        if backend == "auto":
            return xla(shared, leaves)
        with jax.disable_jit(False):
            again = functools.partial(call_by_leaf, backend, subject, kernel, xla)
            return jax.jit(lambda arrays: again(*operands.rebuild(arrays)))(operands.arrays)
    if placement.layout is Layout.EXPLICIT:
        on_shards = functools.partial(shards.on_explicit_axes, placement.mesh, kernel)
        return choose(chooser, on_shards, xla, operands)
    if placement.layout is Layout.AUTOMATIC and placement.mesh.size > 1:
        owned = shards.owners(shared, leaves)
        chooser.partitioned = OnAutomaticAxes(
            placement.mesh, kernel, operands.rebuild, owned, len(leaves)
        )
    return choose(chooser, lambda *args: kernel(*args, None), xla, operands)


@dataclasses.dataclass(eq=False)
class _ByBackend(Chooser):
    backend: str
    subject: str

    def fall_back(self, reason: str) -> None:
        fall_back(self.backend, self.subject, reason)


class OnXla(_ByBackend):
    """For an operation that has no kernel, unless it is transposed."""

    def lower(self, context: Context, values: Lowered, forms: Forms) -> None:
        self.fall_back("it has no kernel.")

    def run(self, arrays: Sequence[jax.Array], forms: Forms) -> None:
        self.fall_back("it has no kernel.")


@dataclasses.dataclass(eq=False)
class _ByPlatform(_ByBackend):
    placement: Placement
    partitioned: OnAutomaticAxes | None = None

    def lower(self, context: Context, values: Lowered, forms: Forms) -> Lowered | None:
        module, (layout, mesh) = context.module_context, self.placement
        platform = " and ".join(module.platforms)
        devices = getattr(module.axis_context, "num_devices", None)
        if (form := self._form_for(platform, forms)) is None:
            return None
        if module.lowering_parameters.for_export:
            self.fall_back("an exported program must run where this library is not installed.")
        elif layout in (Layout.WHOLE, Layout.AUTOMATIC) and devices != max(mesh.size, 1):
            self.fall_back("the program is for several devices, but its arrays name no mesh.")
        elif self.partitioned and (reason := self.partitioned.obstacle(platform)):
            self.fall_back(reason)
        else:
            with self._if_it_has_a_kernel(platform):
                if self.partitioned:
                    return self.partitioned.lower(context, values, form, platform)
                return mlir.lower_fun(form)(context, *values)
        return None

    def run(self, arrays: Sequence[jax.Array], forms: Forms) -> list[jax.Array] | None:
        devices = {device for x in arrays if isinstance(x, jax.Array) for device in x.devices()}
        if len(devices) != 1:
            self.fall_back(
                f"outside jit, there is no kernel for arrays on {sorted(map(str, devices))}."
            )
            return None
        (device,) = devices
        is_cuda = device.platform == "gpu" and device in library.devices("cuda")
        platform = "cuda" if is_cuda else device.platform
        if form := self._form_for(platform, forms):
            with self._if_it_has_a_kernel(platform):
                return form(*arrays)
        return None

    def _form_for(self, platform: str, forms: Forms) -> Flat | None:
        build = library.BUILDS.get(platform)
        if build is library.CPU:
            return forms.traced
        if build is None or not (build.is_proven or self.backend == "native"):
            self.fall_back(f"there is no kernel for {platform}.")
        # Lowering for a platform that this process cannot run needs no library.
        elif (reason := library.why_unavailable(platform)) and library.devices(platform):
            self.fall_back(f"there are no kernels for {platform}: {reason}")
        else:
            return library.calling(build, forms.source)
        return None

    @contextlib.contextmanager
    def _if_it_has_a_kernel(self, platform: str) -> Iterator[None]:
        try:
            yield
        except library.MissingKernel:
            self.fall_back(f"there is no kernel for {platform}.")

    def result_type(self, aval: Any) -> Any:
        if self.placement.layout is not Layout.AUTOMATIC:
            return aval
        # A later call must see that these results are on the mesh.
        return aval.update(sharding=NamedSharding(self.placement.mesh, jax.P(*[None] * aval.ndim)))
