"""Which releases of ROCm the build takes."""

import pytest

from tools import rocm
from turbofan._compile import BuildError


def test_a_compiler_that_would_not_round_to_bfloat16_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    hipcc = tmp_path / "bin" / "hipcc"
    hipcc.parent.mkdir()
    hipcc.touch(0o755)

    hipcc.write_text("#!/bin/sh\necho 'HIP version: 6.2.41134'\necho 'AMD clang version 18.0.0git'\n")
    with pytest.raises(BuildError, match=r"from ROCm 6\.4 .*hipcc is older.* TURBOFAN_CPU_ONLY=1"):
        rocm.choose_rocm("gfx942", [])
    assert rocm.choose_rocm("", []) is None

    hipcc.write_text("#!/bin/sh\necho 'HIP version: 6.4.43482'\necho 'AMD clang version 19.0.0git'\n")
    assert rocm.choose_rocm("gfx942", []).compiler == hipcc
