#!/usr/bin/env bash
# One night: runs nightly.yaml in the current folder, and exits 4 if capacity has dropped against the reference.
# The first complete run becomes the reference, and stays that until you move the link, so slow drift is caught too.
set -euo pipefail

runs=results/nightly
mkdir -p "$runs"
exec 9>"$runs/.lock"
flock --nonblock 9 || { echo "the previous night is still running" >&2; exit 75; }

gate=()
[ -e "$runs/reference" ] && gate=(--compare-to "$runs/reference")
status=0
servetune run nightly.yaml --set name=nightly "${gate[@]}" 9>&- || status=$?

if [ $status = 0 ] && [ ! -e "$runs/reference" ]; then
  ln -sfn "$(readlink "$runs/latest")" "$runs/reference"
fi
servetune history "$runs" >/dev/null || true
exit $status
