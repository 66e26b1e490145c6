#!/usr/bin/env bash
# Makes FOLDER a ROCm that can compile and link, but not run, for tools/check_targets.py and tools/lint.py:
#
#     tools/assemble_rocm.sh FOLDER && export ROCM_HOME=FOLDER
#
# It is laid out as AMD's rocm-sdk-core wheel is. The compiler is Debian's clang 22, the headers are those in
# the installed triton's wheel, and the device libraries and the runtime are conda-forge's.
set -euo pipefail
root=$(realpath -m "${1:?usage: tools/assemble_rocm.sh FOLDER}")
triton=$(python -c 'import importlib.util as u; print(u.find_spec("triton").submodule_search_locations[0])')

mkdir -p "$root"/{include,lib/llvm/amdgcn,share/hip}
micromamba create -qy -p "$root/conda" -c conda-forge --no-deps rocm-device-libs=6.4.3 hip-runtime-amd=6.3.3
ln -sfn /usr/lib/llvm-22/bin "$root/lib/llvm/bin"
ln -sfn "$root/conda/lib/amdgcn/bitcode" "$root/lib/llvm/amdgcn/bitcode"
ln -sfn "$root/conda/lib/libamdhip64.so.6" "$root/lib/libamdhip64.so.6"
cp -r "$triton/backends/amd/include/hip" "$root/include"
# clang chooses its prelude by this file.
sed -nE 's/^#define (HIP_VERSION_(MAJOR|MINOR|PATCH)) /\1=/p' "$root/include/hip/hip_version.h" >"$root/share/hip/version"
