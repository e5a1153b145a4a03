#!/bin/sh
# V1 caches prefixes by default. A trainer written for V0 never resets that cache, so it outlives weight updates.
# V1 also schedules asynchronously by default, but not on a CPU.
. "$(dirname "$0")/common.sh"

replay cached --engine "$NEW" --set logprobs_mode=processed_logprobs
show_fault baseline cached
show_parity
