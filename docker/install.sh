#!/bin/sh
# Usage: install.sh cpu|gpu, in the source folder of an image's build stage.
# Makes the environment /opt/quantrt, which is all that the final stage takes from this one.
set -eu

venv=/opt/quantrt
# NVIDIA's images pin their own Python packages through this.
unset PIP_CONSTRAINT
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

install_for_cpu() {
    python3 -m venv "$venv"
    "$venv/bin/pip" install --only-binary :all: '.[grpc]'
}

install_for_gpu() {
    # Looked for and not imported: it loads the driver's libraries, which no image build has.
    python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("tensorrt"))' || {
        echo "The base image's python3 has no TensorRT. Give BASE an image that has it." >&2
        exit 1
    }
    export PATH="/usr/local/cuda/bin:$PATH"
    # pycuda is added where the base can compile it. cuda-python comes as a wheel, and is preferred.
    if command -v nvcc >/dev/null; then
        compiler="g++ python3-dev" extras=pycuda,cuda-python
        cuda_major=$(nvcc --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
    else
        compiler="" extras=jetson cuda_major=12
    fi

    apt-get update
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv $compiler
    python3 -m venv --system-site-packages "$venv"
    # Ubuntu 22.04's pip lets the system's old packages into its isolated builds, which then fail.
    "$venv/bin/pip" install --upgrade pip
    # Only TensorRT is to come from the system, whose other packages were built for an older NumPy.
    "$venv/bin/pip" install --ignore-installed --only-binary :all: --no-binary pycuda \
        ".[$extras,grpc]" "cuda-bindings==$cuda_major.*"
}

"install_for_$1"
