#!/bin/sh
# V0 kept the KV of running requests across an update. V1's pause_generation recomputes it unless it is called with
# clear_cache=False, and --cold replays an update that way.
. "$(dirname "$0")/common.sh"

replay cleared --engine "$NEW" --cold --set logprobs_mode=processed_logprobs \
    --set enable_prefix_caching=false --set async_scheduling=false
show_fault baseline cleared
show_parity
