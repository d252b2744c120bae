# Jobs to extend: see docs/ci.md. `quantrt ci` reads its flags from the QUANTRT_CI_* variables itself.

.quantrt:
  image: python:3.12
  variables:
    QUANTRT_EXTRAS: rtx
    QUANTRT_CI_OUT: quantrt-ci
    QUANTRT_CI_CACHE_DIR: .quantrt-cache
  script:
    - |
      if [ -z "${QUANTRT_COMMAND:-}" ]; then
        source_url="${QUANTRT_SOURCE:?Set it to the repository of quantrt, as git+URL@TAG, or set QUANTRT_COMMAND.}"
        venv=.quantrt-venv
        # JetPack's TensorRT is a system package.
        if [ -e /etc/nv_tegra_release ]; then
          python3 -m venv --clear --system-site-packages "$venv"
        else
          python3 -m venv --clear "$venv"
        fi
        # Ubuntu 22.04's pip lets the system's old packages into its isolated builds, which then fail.
        "$venv/bin/python" -m pip install --quiet --upgrade pip || exit
        PATH="$PATH:/usr/local/cuda/bin" "$venv/bin/python" -m pip install --quiet \
          "quantrt[$QUANTRT_EXTRAS] @ $source_url" || exit
        QUANTRT_COMMAND="$venv/bin/quantrt"
      fi
    - '"$QUANTRT_COMMAND" ci'
  cache:
    key: quantrt-$CI_JOB_NAME_SLUG
    paths:
      - $QUANTRT_CI_CACHE_DIR
    when: always
  artifacts:
    name: $CI_JOB_NAME_SLUG
    when: always
    paths:
      - $QUANTRT_CI_OUT
    reports:
      junit: $QUANTRT_CI_OUT/junit.xml

# For a Jetson or GPU runner, after a job that extends .quantrt: it takes that job's bundle.
.quantrt-device:
  extends: .quantrt
  variables:
    QUANTRT_EXTRAS: jetson
    QUANTRT_CI_MODEL: quantrt-ci/bundle
    QUANTRT_CI_OUT: quantrt-device
    QUANTRT_CI_ENGINE: tensorrt
