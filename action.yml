name: quantrt engine build
description: Build an INT8 bundle from an ONNX model, and check its accuracy, its TensorRT engine and its latency.

inputs:
  model:
    description: An ONNX file, or a finished bundle.
    required: true
  name:
    description: Names the artifact and the cache. Each use in a workflow needs its own.
    default: quantrt
  calib:
    description: Calibration data. A folder of images, a list file, a video, .npz or .npy.
  preset:
    description: Model family, e.g. yolov8.
  config:
    description: TOML spec file.
  cache:
    description: Calibration cache to import ranges from.
  precision:
    description: int8 (the default), fp16 or fp32.
  method:
    description: auto (the default), minmax, percentile, entropy or mse.
  effort:
    description: fast, default or best.
  keep-float:
    description: Patterns of layers to keep in float, separated by spaces or newlines.
  threshold:
    description: Accuracy thresholds as NAME=VALUE, separated by spaces or newlines.
  spec-check:
    description: "off: accept a spec whose results cannot be right. The verdict is then unverified."
  min-sqnr:
    description: Fail if the output SQNR is below this, in dB.
  data:
    description: Labelled images to score the bundle on. The default is calib.
  labels:
    description: Their labels, if they are not in a usual place.
  min-score:
    description: Fail if mAP, mIoU or top-1 accuracy is below this, in percent.
  max-drop:
    description: Fail if that score is more than this many points below the source's.
  no-probe:
    description: true keeps your data out of the bundle.
  target:
    description: TensorRT or JetPack release to check the bundle for, e.g. jetpack6.
  engine:
    description: auto (the default), none, tensorrt or rtx.
  allow-unverified:
    description: true passes a model whose accuracy could not be measured.
  max-latency-ms:
    description: Maximum p95 latency. Needs a Jetson or GPU runner.
  latency-stage:
    description: Stage that max-latency-ms applies to. One of gpu, inference (the default) or total.
  tune:
    description: true runs quantrt tune and keeps its choice. Needs a Jetson or GPU runner.
  tune-data:
    description: Images or arrays that tune checks results on.
  extras:
    description: quantrt's extras to install. jetson on a Jetson, tensorrt on an x86 GPU runner.
    default: rtx
  command:
    description: Path of an installed quantrt. Skips the installation.

outputs:
  result:
    description: pass, fail or error.
    value: ${{ steps.job.outputs.result }}
  cache-hit:
    description: true if nothing had to be built.
    value: ${{ steps.job.outputs.cache-hit }}
  bundle:
    description: The bundle's folder. Empty unless the job passed.
    value: ${{ steps.job.outputs.bundle }}
  junit:
    description: The JUnit file.
    value: ${{ steps.job.outputs.junit }}

runs:
  using: composite
  steps:
    - name: Install quantrt
      if: inputs.command == ''
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: |
        # shellcheck source=/dev/null
        source "$GITHUB_ACTION_PATH/.github/action/plain-log.sh"
        flags=()
        # JetPack's TensorRT is a system package.
        if [ -e /etc/nv_tegra_release ]; then flags=(--system-site-packages); fi
        python3 -m venv "${flags[@]}" "$RUNNER_TEMP/quantrt-venv"
        # Ubuntu 22.04's pip lets the system's old packages into its isolated builds, which then fail.
        "$RUNNER_TEMP/quantrt-venv/bin/python" -m pip install --quiet --upgrade pip
        cd "$GITHUB_ACTION_PATH"
        PATH="$PATH:/usr/local/cuda/bin" "$RUNNER_TEMP/quantrt-venv/bin/python" -m pip install --quiet ".[$EXTRAS]"

    # The newest cache of this name is restored; quantrt then tells by content whether it fits.
    - name: Restore earlier results
      id: restore
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/quantrt-cache
        key: quantrt/${{ inputs.name }}/${{ runner.arch }}/${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: quantrt/${{ inputs.name }}/${{ runner.arch }}/

    - name: Build and check
      id: job
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        QUANTRT_CI_MODEL: ${{ inputs.model }}
        QUANTRT_CI_CALIB: ${{ inputs.calib }}
        QUANTRT_CI_PRESET: ${{ inputs.preset }}
        QUANTRT_CI_CONFIG: ${{ inputs.config }}
        QUANTRT_CI_CACHE: ${{ inputs.cache }}
        QUANTRT_CI_PRECISION: ${{ inputs.precision }}
        QUANTRT_CI_METHOD: ${{ inputs.method }}
        QUANTRT_CI_EFFORT: ${{ inputs.effort }}
        QUANTRT_CI_KEEP_FLOAT: ${{ inputs.keep-float }}
        QUANTRT_CI_THRESHOLD: ${{ inputs.threshold }}
        QUANTRT_CI_SPEC_CHECK: ${{ inputs.spec-check }}
        QUANTRT_CI_MIN_SQNR: ${{ inputs.min-sqnr }}
        QUANTRT_CI_DATA: ${{ inputs.data }}
        QUANTRT_CI_LABELS: ${{ inputs.labels }}
        QUANTRT_CI_MIN_SCORE: ${{ inputs.min-score }}
        QUANTRT_CI_MAX_DROP: ${{ inputs.max-drop }}
        QUANTRT_CI_NO_PROBE: ${{ inputs.no-probe }}
        QUANTRT_CI_TARGET: ${{ inputs.target }}
        QUANTRT_CI_ENGINE: ${{ inputs.engine }}
        QUANTRT_CI_ALLOW_UNVERIFIED: ${{ inputs.allow-unverified }}
        QUANTRT_CI_MAX_LATENCY_MS: ${{ inputs.max-latency-ms }}
        QUANTRT_CI_LATENCY_STAGE: ${{ inputs.latency-stage }}
        QUANTRT_CI_TUNE: ${{ inputs.tune }}
        QUANTRT_CI_TUNE_DATA: ${{ inputs.tune-data }}
      run: |
        # shellcheck source=/dev/null
        source "$GITHUB_ACTION_PATH/.github/action/plain-log.sh"
        out=$(mktemp -d "$RUNNER_TEMP/quantrt-out-XXXXXX")
        status=0
        "${COMMAND:-$RUNNER_TEMP/quantrt-venv/bin/quantrt}" ci \
          --out "$out" --cache-dir "$RUNNER_TEMP/quantrt-cache" || status=$?

        # The outputs are fixed words and the runner's own paths, so no input can add one.
        result=error hit=false
        if [ -f "$out/result.json" ]; then
          case "$status" in 0) result=pass ;; 1) result=fail ;; esac
          if grep -qx '  "cache_hit": true,' "$out/result.json"; then hit=true; fi
          cat "$out/summary.md" >>"$GITHUB_STEP_SUMMARY"
          printf '%s\n' "folder=$out" "junit=$out/junit.xml" >>"$GITHUB_OUTPUT"
        fi
        if [ "$result" = pass ]; then echo "bundle=$out/bundle" >>"$GITHUB_OUTPUT"; fi
        if [ "$hit" = false ] && [ -d "$out/bundle" ]; then echo "save=true" >>"$GITHUB_OUTPUT"; fi
        printf '%s\n' "result=$result" "cache-hit=$hit" >>"$GITHUB_OUTPUT"
        exit "$status"

    - name: Save the results for later runs
      if: ${{ !cancelled() && steps.job.outputs.save == 'true' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/quantrt-cache
        key: ${{ steps.restore.outputs.cache-primary-key }}

    - name: Upload the bundle and the reports
      if: ${{ !cancelled() && steps.job.outputs.folder != '' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.name }}
        path: ${{ steps.job.outputs.folder }}
        if-no-files-found: error
