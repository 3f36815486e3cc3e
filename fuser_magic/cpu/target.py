"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.is_arm

    def masks_accesses(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores just some of a vector's adjacent elements."""
        return self.vector_bytes == 64 or ("avx2" in self.features and itemsize >= 4)

    def masks_gathers(self, itemsize: int) -> bool:
        return self.vector_bytes == 64 and itemsize >= 4


@functools.cache
def host() -> Target:
    """This processor, less the features that start with a prefix in FUSER_MAGIC_DISABLE_FEATURES."""
    import llvmlite.binding as llvm

    disabled = tuple(os.environ.get("FUSER_MAGIC_DISABLE_FEATURES", "").replace(",", " ").split())
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    kept = frozenset(name for name in features if not name.startswith(disabled))
    # A named CPU brings its features back, so a reduced set goes with the generic one.
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name() if kept == features else "generic", kept)
