"""CuPy, and NVRTC by way of CuPy's binding. CuPy's own compiler front end is avoided, since it flushes subnormals."""

from __future__ import annotations

import importlib
from typing import Any

from fuser_magic.errors import DeviceError

_INSTALL = "`pip install cupy-cuda12x`, or `cupy-cuda13x` for CUDA 13"


def cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"The CUDA device needs CuPy, which cannot be imported. Install it: {_INSTALL}.") from error


def require_gpu() -> None:
    runtime = cupy().cuda.runtime
    try:
        found = "" if runtime.getDeviceCount() else "it counts none"
    except runtime.CUDARuntimeError as error:
        found = str(error)
    if found:
        raise DeviceError(
            f"The CUDA device needs an NVIDIA GPU, and CuPy finds none ({found}). Install NVIDIA's driver and check "
            "it with `nvidia-smi`, or in Colab choose a GPU runtime. `--dry-run --device cuda` needs no GPU."
        )


def target_for(capability: int) -> str:
    """A GPU that is newer than NVRTC gets PTX, which its driver compiles."""
    known = cupy().cuda.nvrtc.getSupportedArchs()
    older = max((architecture for architecture in known if architecture < capability), default=capability)
    return f"sm_{capability}" if capability in known else f"compute_{older}"


def compiled(source: str, target: str, *, fast_math: bool = False, more: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """A cubin for a target `sm_*`, or PTX for `compute_*`, and the compiler's log."""
    nvrtc = cupy().cuda.nvrtc
    contracts, is_precise = str(fast_math).lower(), str(not fast_math).lower()
    options = f"--fmad={contracts}", f"--prec-div={is_precise}", "--prec-sqrt=true", "--ftz=false"
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        try:
            nvrtc.compileProgram(program, (f"--gpu-architecture={target}", "--std=c++17", *options, *more))
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"NVRTC refuses a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
        # CuPy drops the last byte, a zero, which in a cubin is part of the file.
        code = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return code + b"\0", nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


def ptx(source: str, *, fast_math: bool = False) -> str:
    try:
        code, _ = compiled(source, "compute_75", fast_math=fast_math)
    except (DeviceError, OSError, RuntimeError) as error:
        return f"// PTX needs CuPy and NVRTC: {str(error).splitlines()[0]}\n"
    return code.decode().rstrip("\0")
