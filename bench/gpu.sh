#!/usr/bin/env bash
# Every check and timing that needs an NVIDIA card, from a bare checkout: bench/gpu.sh 1|2 [RESULTS]
#
# Part 1 checks the kernels and times them. Part 2 has whole reconstructions' tests, growth and compute-sanitizer.
# Each part ends within 570 s, goes on after a failure, and writes partN.log and partN.txt into RESULTS (out/gpu).
#
# WHEELS=FOLDER  wheels of libraries that the host lacks. They are installed aside, with no network.
# BACKEND=cpu    a rehearsal without a card, at small sizes.
set -uo pipefail
part=${1:-}
[[ $part == [12] ]] || { sed -n '2,8s/^# \?//p' "$0" >&2; exit 2; }
root=$(realpath "$(dirname "$0")/..")
results=$(realpath -m "${2:-$root/out/gpu}")
wheels=${WHEELS:+$(realpath "$WHEELS")}
backend=${BACKEND:-cuda}
limit=560 failed=0 log=$results/part$part.log summary=$results/part$part.txt

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$results" && cd "$root" && : >"$log" && : >"$summary" || exit 2
export PYTHONPATH=$root:$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# step NAME SECONDS COMMAND...: a step gets so many seconds, or what is left of the part's.
step() {
    local name=$1 start=$SECONDS seconds=$(($2 < limit - SECONDS ? $2 : limit - SECONDS)) status=124 outcome
    echo "== $name" | tee -a "$log"
    if ((seconds > 0)); then
        timeout --kill-after 5 "$seconds" "${@:3}" 2>&1 | tee -a "$log"
        status=${PIPESTATUS[0]}
    fi
    case $status in
        0) outcome=passed ;;
        124 | 137) outcome="OUT OF TIME" ;;
        *) outcome="FAILED ($status)" ;;
    esac
    ((status == 0)) || failed=1
    printf '%-22s %4d s  %s\n' "$name" $((SECONDS - start)) "$outcome" >>"$summary"
}

pytest=(python3 -m pytest -q -p no:cacheprovider)
workers=$(($(nproc) > 8 ? 8 : $(nproc)))
parallel=(env NUMBA_NUM_THREADS=$(($(nproc) / workers)) "${pytest[@]}" -n "$workers")
[[ $backend == cuda ]] && tested=card size=256 side=1024 || tested=cpu size=64 side=64

[[ -z $wheels ]] || step wheels 60 python3 -m pip install -q --no-index --no-deps --no-compile --target "$site" "$wheels"/*.whl
[[ $backend != cuda ]] || step card 20 nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
# The tests skip what needs a card, so its absence must fail here.
step "back end" 60 python3 -c "import cbct_splat as cs, sys; print(cs.get_backend('$backend').name, sys.version)"

if ((part == 1)); then
    step "kernel check" 120 python3 -m cbct_splat info --check
    step floors 60 python3 bench/floors.py "$backend" "$size"
    step "kernel tests" 200 "${parallel[@]}" tests/test_{backends,forward}.py -k "$tested"
    step reconstructions 150 python3 bench/stages.py "$backend" $((size / 4)) $((size / 2)) "$size"
    step "full size" 300 python3 bench/large.py "$backend" "$side" free 8
else
    # SpekPy's wheel is large, and is often cut down to 40 to 140 kV. Two tests state voltages beyond that.
    step "quality tests" 300 "${parallel[@]}" -k "not (wrong_voltage or voltage_stated_too_low)" \
        tests/test_{quality,calibration,real_scanner,streaming,resuming,prepare,detector_faults,alignment}.py
    step growth 200 python3 bench/growth.py "$backend"
    # CuPy's pool would hide overruns and unwritten memory from the sanitizer.
    unpooled='import cupy, pytest, sys; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))'
    [[ $backend != cuda ]] || for tool in memcheck initcheck synccheck racecheck; do
        step "$tool" 100 compute-sanitizer --tool "$tool" --error-exitcode 1 python3 -c "$unpooled" \
            -q -p no:cacheprovider tests/test_backends.py -k "card and not (whole or memory)"
    done
fi
cat "$summary"
exit "$failed"
