#!/bin/sh
# Builds model.engine from the files beside this script. It needs only JetPack's trtexec.
#
#   ./build-engine.sh [--dla CORE] [--fp16] [--out FILE] [-- TRTEXEC_OPTIONS...]
#
# TRTEXEC names the program, and TENSORRT_VERSION (as in 8.2.1) its version, if they are not found.
set -eu

precision=@PRECISION@
system=${QUANTRT_SYSROOT:-}
here=$(cd "$(dirname "$0")" && pwd)
out=$here/model.engine
dla=

fail() {
    status=$1
    shift
    printf 'error: %s\n' "$*" >&2
    exit "$status"
}

while [ $# -gt 0 ]; do
    case $1 in
        --dla | --out)
            [ $# -gt 1 ] || fail 2 "$1 needs a value."
            if [ "$1" = --dla ]; then dla=$2; else out=$2; fi
            shift ;;
        --fp16) precision=fp16 ;;
        --) shift; break ;;
        *) fail 2 "There is no option '$1'. Use --dla CORE, --fp16 or --out FILE; trtexec's own go after --." ;;
    esac
    shift
done
case $dla in *[!0-9]*) fail 2 "--dla takes the number of a core, such as 0." ;; esac
[ -z "$dla" ] || [ "$precision" != fp32 ] || fail 2 "DLA computes in INT8 and FP16 only. Add --fp16."

trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
[ -x "$trtexec" ] || fail 3 "There is no trtexec at '$trtexec'. Run 'sudo apt install tensorrt', or set TRTEXEC."

version=${TENSORRT_VERSION:-}
for library in "$system"/usr/lib/*/libnvinfer.so.*.*.*; do
    if [ -z "$version" ] && [ -s "$library" ]; then version=${library##*.so.}; fi
done
printf '%s\n' "$version" | grep -Eq '^([7-9]|10)\.(0|[1-9][0-9]?)\.(0|[1-9][0-9]?)(\.[0-9]+)?$' ||
    fail 3 "No TensorRT from 7 to 10 was found ('$version'). Set TENSORRT_VERSION, as in 8.2.1."
IFS=. read -r major minor patch _ <<END
$version
END

if [ "$precision" = int8 ] && grep -aqE 'tegra(210|186)' "$system/proc/device-tree/compatible" 2>/dev/null; then
    echo "This board has no INT8 arithmetic, so the engine is FP16."
    precision=fp16
fi

work=$(mktemp -d "$out.XXXXXX") || fail 2 "Cannot write beside '$out'. Choose another --out."
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

# Half of the free memory, which the GPU shares.
workspace=$(awk '/^MemAvailable:/ { print int($2 / 2048) }' "$system/proc/meminfo" 2>/dev/null || true)
if [ $((major * 100 + minor)) -ge 804 ]; then
    set -- "--memPoolSize=workspace:${workspace:-1024}" "$@"
else
    set -- "--workspace=${workspace:-1024}" "$@"
fi
[ "$major" -ge 8 ] || set -- --explicitBatch "$@"
[ "$precision" = fp32 ] || set -- --fp16 "$@"
[ -z "$dla" ] || set -- "--useDLACore=$dla" --allowGPUFallback "$@"

model=$here/float.onnx
if [ "$precision" = int8 ] && [ -z "$dla" ] && [ "$major" -ge 8 ] && [ -f "$here/model.onnx" ]; then
    model=$here/model.onnx
    set -- --int8 "$@"
elif [ "$precision" = int8 ]; then
    # Without a cache that it accepts, trtexec makes up scales.
    [ -s "$here/calibration.cache" ] || fail 2 "calibration.cache is missing. Copy the whole folder again."
    code=$((major * (major < 10 ? 1000 : 10000) + minor * 100 + patch))
    sed "1s/.*/TRT-$code-EntropyCalibration2/" "$here/calibration.cache" >"$work/cache"
    set -- --int8 "--calib=$work/cache" "$@"
fi

echo "Building an $precision engine with TensorRT $version. This can take many minutes."
{
    status=0
    "$trtexec" "--onnx=$model" "--saveEngine=$work/engine" "$@" 2>&1 || status=$?
    echo "$status" >"$work/status"
} | tee "$work/log"

status=$(cat "$work/status")
if [ "$status" = 137 ]; then
    fail 3 "trtexec was killed, most likely for lack of memory. Stop the desktop or add swap, and try again."
elif [ "$status" != 0 ] || [ ! -s "$work/engine" ]; then
    fail 3 "trtexec failed with status $status: its first [E] line above says why. --fp16 may still build."
elif grep -q 'Calibrated batch' "$work/log"; then
    fail 3 "TensorRT refused the cache and calibrated on random data, so the engine was not kept." \
        "Check TENSORRT_VERSION, or use --fp16."
fi
mv -- "$work/engine" "$out"
printf 'Built %s\n' "$out"
