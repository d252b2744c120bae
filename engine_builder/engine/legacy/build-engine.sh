#!/bin/sh
# Builds model.engine from the files beside this script. It needs only JetPack's trtexec.
# Where run.py can run, the engine is checked against the probe, and a wrong one is not kept.
#
#   ./build-engine.sh [--fastest | --route qdq|cache|fp16] [--dla CORE] [--fp16] [--no-check]
#                     [--out FILE] [-- TRTEXEC_OPTIONS...]
#
# --fastest builds every route, and keeps the fastest engine that passes the check. PYTHON runs run.py.
# TRTEXEC names the program, and TENSORRT_VERSION (as in 8.2.1) its version, if they are not found.
set -eu

precision=@PRECISION@
system=${QUANTRT_SYSROOT:-}
here=$(cd "$(dirname "$0")" && pwd)
out=$here/model.engine
python=${PYTHON:-python3}
dla='' route='' fastest='' check=yes

fail() {
    status=$1
    shift
    printf 'error: %s\n' "$*" >&2
    exit "$status"
}

while [ $# -gt 0 ]; do
    case $1 in
        --dla | --out | --route)
            [ $# -gt 1 ] || fail 2 "$1 needs a value."
            case $1 in --dla) dla=$2 ;; --out) out=$2 ;; *) route=$2 ;; esac
            shift ;;
        --fp16) precision=fp16 ;;
        --fastest) fastest=yes ;;
        --no-check) check= ;;
        --) shift; break ;;
        *) fail 2 "There is no option '$1'. Use --fastest, --route NAME, --dla CORE, --fp16, --no-check" \
            "or --out FILE; trtexec's own go after --." ;;
    esac
    shift
done
[ -z "$fastest" ] || [ "$route$check" = yes ] || fail 2 "--fastest checks every route. Leave out --route and --no-check."
case $route in *[!a-z0-9]*) fail 2 "--route takes one name, such as cache." ;; esac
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
[ -z "$dla" ] || set -- "--useDLACore=$dla" --allowGPUFallback "$@"

routes=$precision
if [ "$precision" = int8 ]; then
    routes="cache fp16"
    if [ -z "$dla" ] && [ "$major" -ge 8 ] && [ -f "$here/model.onnx" ]; then routes="qdq $routes"; fi
fi
if [ -n "$route" ]; then
    case " $routes " in
        *" $route "*) routes=$route ;;
        *) fail 2 "--route '$route' is not possible here. Choose from: $routes." ;;
    esac
fi
[ -n "$fastest" ] || routes=${routes%% *}

if [ -n "$check" ] && ! "$python" "$here/run.py" --ready 2>"$work/reason"; then
    reason=$(sed 's/^error: //' "$work/reason")
    [ -z "$fastest" ] || fail 3 "--fastest needs run.py, which cannot run: $reason"
    printf 'The engine will not be checked, since run.py cannot run: %s\n' "$reason"
    check=
fi

# Builds $work/ROUTE.engine. It runs in a subshell, so `fail` ends only this route.
build() (
    name=$1
    shift
    model=$here/float.onnx
    [ "$name" = fp32 ] || set -- --fp16 "$@"
    if [ "$name" = qdq ]; then
        model=$here/model.onnx
        set -- --int8 "$@"
    elif [ "$name" = cache ]; then
        # Without a cache that it accepts, trtexec makes up scales.
        [ -s "$here/calibration.cache" ] || fail 2 "calibration.cache is missing. Copy the whole folder again."
        code=$((major * (major < 10 ? 1000 : 10000) + minor * 100 + patch))
        sed "1s/.*/TRT-$code-EntropyCalibration2/" "$here/calibration.cache" >"$work/cache" ||
            fail 3 "Cannot write in '$work'."
        set -- --int8 "--calib=$work/cache" "$@"
    fi

    echo "Building the $name route with TensorRT $version. This can take many minutes."
    {
        status=0
        "$trtexec" "--onnx=$model" "--saveEngine=$work/$name.engine" "$@" 2>&1 || status=$?
        echo "$status" >"$work/status"
    } | tee "$work/log"

    status=$(cat "$work/status")
    if [ "$status" = 137 ]; then
        fail 3 "trtexec was killed, most likely for lack of memory. Stop the desktop or add swap, and try again."
    elif [ "$status" != 0 ] || [ ! -s "$work/$name.engine" ]; then
        fail 3 "trtexec failed with status $status: its first [E] line above says why. --fp16 may still build."
    elif grep -q 'Calibrated batch' "$work/log"; then
        fail 3 "TensorRT refused the cache and calibrated on random data, so the engine was not kept." \
            "Check TENSORRT_VERSION, or use --fp16."
    fi
)

# Checks and times $work/ROUTE.engine, and leaves run.py's output in $work/checked.
verify() (
    case $1 in qdq | cache) kind=int8 ;; *) kind=$1 ;; esac
    status=0
    "$python" "$here/run.py" "$work/$1.engine" --precision "$kind" >"$work/checked" || status=$?
    cat "$work/checked"
    [ "$status" != 1 ] || fail 3 "The $1 engine gives wrong results, so it was not kept." \
        "Try --fastest or --fp16. To keep it anyway, pass --no-check."
    [ "$status" = 0 ] || fail 3 "The $1 engine could not be run. To keep it anyway, pass --no-check."
)

best='' best_ms='' last=3
for one in $routes; do
    result="did not build"
    if build "$one" "$@" && result="failed its check" && { [ -z "$check" ] || verify "$one"; }; then
        ms=$([ -z "$check" ] || awk '/^GPU time: / { print $3 }' "$work/checked")
        result="$ms ms"
        if [ -z "$best" ] || awk "BEGIN { exit !($ms < $best_ms) }"; then best=$one best_ms=$ms; fi
    else
        last=$?
    fi
    printf '  %-6s %s\n' "$one" "$result" >>"$work/table"
done
[ -z "$fastest" ] || cat "$work/table"
[ -n "$best" ] || exit "$last"
mv -- "$work/$best.engine" "$out"
printf 'Built %s by the %s route\n' "$out" "$best"
