"""The machine code of kernels and of the driver, by way of the caches."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fuser_magic import platforms
from fuser_magic.backends.cpu import jit, self_test
from fuser_magic.backends.cpu.arguments import passed_literals
from fuser_magic.backends.cpu.codegen import generate
from fuser_magic.backends.cpu.inner_loops import imports_of
from fuser_magic.backends.cpu.native import system
from fuser_magic.backends.cpu.native.pool import POOL_BYTES
from fuser_magic.backends.cpu.polling import polling_key
from fuser_magic.backends.cpu.streaming import large_arrays
from fuser_magic.backends.cpu.target import host
from fuser_magic.loops.printer import print_kernel
from fuser_magic.program.kernels import Variant
from fuser_magic.runtime import c_api, disk_cache, kernel_cache

_drivers: list[tuple[Callable[[bytes], int], dict[str, int]]] = []


@functools.lru_cache(maxsize=16)
def source_of(variant: Variant) -> str:
    return generate(variant.kernel, host(), fast_math=variant.fast_math)


def library_of(variant: Variant, quickly: bool = False) -> jit.Library:
    """`quickly` settles for LLVM's fast code generator, which takes half the time, unless better code is cached."""
    self_test.SELF_TEST.require()
    key = _key_of(variant)
    is_quick = quickly and not kernel_cache.holds(key)
    return kernel_cache.fetch(
        key + " quick" * is_quick,
        lambda: jit.object_code(source_of(variant), host(), optimise=not is_quick),
        lambda code: jit.Library(code, host(), imports_of(variant.kernel)),
    )


@functools.lru_cache(maxsize=16)
def _key_of(variant: Variant) -> str:
    text = print_kernel(kernel := variant.kernel, anonymous=True, passed=passed_literals(kernel))
    by_size = polling_key(kernel, host().vector_bytes), large_arrays(kernel).key(kernel)
    return _key(f"{_digest(text)} {variant.fast_math} {by_size}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def library_of_loop(source: str, converts_ifs: bool) -> jit.Library:
    self_test.SELF_TEST.require()
    key = _key(f"loop {_digest(source)} {converts_ifs}")
    generate_code = partial(jit.object_code, source, host(), converts_ifs=converts_ifs)
    return kernel_cache.fetch(key, generate_code, partial(jit.Library, target=host()))


def _key(name: str) -> str:
    target = host()
    return f"{name} {jit.LLVM_VERSION} {target.triple} {target.cpu} {target.llvm_features}"


def driver() -> Callable[[bytes], int]:
    return _loaded_driver()[0]


def driver_address() -> int:
    """Of `drive`, for generated code to call."""
    return _loaded_driver()[1]["drive"]


def driver_symbols() -> dict[str, int] | None:
    """Their addresses, if the driver has been loaded."""
    return _drivers[0][1] if _drivers else None


def _loaded_driver() -> tuple[Callable[[bytes], int], dict[str, int]]:
    """There is one for the process, because it holds the thread pool."""
    self_test.SELF_TEST.require()
    if not _drivers:  # tested first, since the lock is held for as long as any kernel compiles
        with jit.lock:
            _drivers[:] = _drivers or [_load_driver()]
    return _drivers[0]


def _load_driver() -> tuple[Callable[[bytes], int], dict[str, int]]:
    target = replace(host(), cpu="generic", features=frozenset())
    key = _key(f"driver {sys.version} {sys.implementation.cache_tag} {object.__basicsize__} {tuple.__basicsize__}")
    if (code := disk_cache.read(key)) is None:
        from fuser_magic.backends.cpu.native.driver import driver_source

        disk_cache.write(key, code := jit.object_code(driver_source(target), target, optimise=False))
    library = jit.Library(code, target, system.imports())
    drive, pool = library.address("builtin"), library.data_address("pool")
    functions = "drive", "copy_blocks", "allocate", "allocate_zeros", "deallocate", "trim"
    symbols = {name: library.address(name) for name in functions}
    symbols |= {"free_list": library.data_address("free_list"), "pool": pool}
    library.keep_forever()  # the pool's threads outlive the interpreter
    platforms.at_fork(after_in_child=partial(ctypes.memset, pool, 0, POOL_BYTES))  # but are not in a child
    return c_api.builtin_function(b"drive", drive), symbols
