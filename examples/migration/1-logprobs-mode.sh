#!/bin/sh
# V1 reports logprobs from before temperature, unless logprobs_mode says otherwise.
. "$(dirname "$0")/common.sh"

replay raw --engine "$NEW" --set enable_prefix_caching=false --set async_scheduling=false
show_fault baseline raw
show_parity
