#!/usr/bin/env bash
# Installs SGLang into DIR so that it runs on a CPU, for trying and testing servetune without a GPU.
# Its wheel is made for CUDA, so the GPU kernels are left out and plain PyTorch computes. Timings mean nothing.
#
# Usage: examples/cpu/install-sglang.sh DIR    (needs uv and 7 GB of disk)
# Then:  export PATH="DIR/bin:$PATH"
set -euo pipefail

dir=$(realpath -m "${1:?usage: install-sglang.sh DIR}")
version=1.0.1
mkdir -p "$dir/bin" "$dir/stand-in"

if [ ! -e "$dir/installed-$version" ]; then
  uv venv --quiet --clear "$dir/venv"
  uv pip install --quiet --python "$dir/venv/bin/python" --no-deps "sglang==$version"
  for_gpus='cuda-|flashinfer|humming|nvidia-|nvshmem|quack|sgl-|sglang-kernel|tilelang|torch_memory_saver|tml-'
  sed -n '/extra ==/d; s/^Requires-Dist: //p' "$dir"/venv/lib/*/site-packages/sglang-*.dist-info/METADATA |
    grep -vE "^($for_gpus)" | uv pip install --quiet --python "$dir/venv/bin/python" --requirements -
  touch "$dir/installed-$version"
fi

cat >"$dir/stand-in/sgl_kernel.py" <<'PY'
"""Lets SGLang import its kernels by name. On this path none of them is called."""
from functools import partial


def _refuse(name, *arguments, **options):
    raise NotImplementedError(f"{name} needs SGLang's kernel package")


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return partial(_refuse, name)
PY

for program in sglang:sglang sglang-python:python; do
  install /dev/stdin "$dir/bin/${program%:*}" <<SH
#!/usr/bin/env bash
export PATH=$(printf %q "$dir/venv/bin"):\$PATH PYTHONPATH=$(printf %q "$dir/stand-in")\${PYTHONPATH:+:\$PYTHONPATH}
export SGLANG_USE_CPU_ENGINE=1 SGLANG_CPU_OMP_THREADS_BIND=\${SGLANG_CPU_OMP_THREADS_BIND:-0} OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # cached bytecode halves the start
exec ${program#*:} "\$@"
SH
done
echo "Installed SGLang $version for the CPU. Next: export PATH=\"$dir/bin:\$PATH\""
