"""A virtual machine may name a processor and hide some of its features."""

import llvmlite.binding as llvm
import pytest

from fuser_magic.backends.cpu import jit, target
from fuser_magic.backends.cpu import machine_code as cpu_code

pytestmark = pytest.mark.skipif(not llvm.get_process_triple().startswith("x86"), reason="the features are x86's")

SKYLAKE = "sse sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512cd"
SOURCE = """
declare <16 x float> @llvm.fma.v16f32(<16 x float>, <16 x float>, <16 x float>)
define void @step(<16 x float>* %data) {
  %x = load <16 x float>, <16 x float>* %data
  %y = call <16 x float> @llvm.fma.v16f32(<16 x float> %x, <16 x float> %x, <16 x float> %x)
  store <16 x float> %y, <16 x float>* %data
  ret void
}
"""


@pytest.fixture
def hiding(monkeypatch):
    def make(*hidden):
        features = {name: name not in hidden for name in SKYLAKE.split()}
        monkeypatch.delenv("FUSER_MAGIC_DISABLE_FEATURES", raising=False)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "skylake-avx512")
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
        return target.host.__wrapped__()

    return make


@pytest.mark.parametrize(
    ("hidden", "vector_bytes", "has_fma", "forbidden"),
    [
        ("avx512f", 32, True, "zmm"),
        ("avx512vl", 32, True, "zmm"),
        ("avx2", 16, True, "zmm"),
        ("fma", 32, False, "vfmadd"),
        ("avx", 16, False, "vmov"),
    ],
)
def test_no_hidden_instruction_is_used(hiding, hidden, vector_bytes, has_fma, forbidden):
    assert forbidden in jit.assembly(SOURCE, hiding())
    reduced = hiding(hidden)
    assert forbidden not in jit.assembly(SOURCE, reduced)
    assert (reduced.vector_bytes, reduced.has_fma) == (vector_bytes, has_fma)


def test_half_conversions_need_avx(hiding):
    assert "f16c" not in hiding("avx").features


def test_the_cache_key_has_the_absent_features(hiding, monkeypatch):
    reduced = hiding("avx512f")
    keys = set()
    for each in reduced, target.Target(reduced.triple, reduced.cpu, reduced.features):
        monkeypatch.setattr(cpu_code, "host", lambda each=each: each)
        keys.add(cpu_code._key("kernel"))
    assert len(keys) == 2
