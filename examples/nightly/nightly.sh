#!/usr/bin/env bash
# One night: runs nightly.yaml in the current folder, and exits 4 if capacity has dropped against the reference.
# The first complete run becomes the reference, and stays that until you move the link, so slow drift is caught too.
set -euo pipefail

# cron's PATH lacks the usual places of servetune and vllm.
PATH=$PATH:$HOME/.cargo/bin:$HOME/.local/bin:/usr/local/bin

runs=results/nightly
mkdir -p "$runs"
exec 9>"$runs/.lock"
flock --nonblock 9 || { echo "the previous night is still running" >&2; exit 75; }

# Once a night has had a winner there is a gate. If its reference has been deleted, servetune refuses to run.
gate=()
if [ -e "$runs/reference" ] || [ -L "$runs/reference" ] || [ -e .nightly-has-reference ]; then
  gate=(--compare-to "$runs/reference")
fi
status=0
servetune run nightly.yaml --set name=nightly "${gate[@]}" 9>&- || status=$?

if [ $status = 0 ] && [ ${#gate[@]} = 0 ]; then
  ln -sfn "$(readlink "$runs/latest")" "$runs/reference"
fi
# Outside the results, so that it outlasts any cleaning of them. Delete it and the link to begin anew.
if [ -e "$runs/reference" ]; then touch .nightly-has-reference; fi
servetune history "$runs" >/dev/null || true
exit $status
