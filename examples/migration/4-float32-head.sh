#!/bin/sh
# An engine in bfloat16 rounds its logits, and a trainer with a float32 lm_head does not. The new engine plays both
# parts, so that the head is all that differs. On SmolLM2 that is within bfloat16's noise; pythia-160m has logits of
# several hundred, which bfloat16 rounds to multiples of 4.
. "$(dirname "$0")/common.sh"

rolltape record -o bfloat16-head --force --engine "$NEW" --top-k 5 -- python "$here/large_logits.py"

with_float32_head() {
    rolltape replay bfloat16-head --force -o "$1" --engine "$NEW" --set head_dtype=float32 --no-noise
}

with_float32_head trainer
show_fault trainer bfloat16-head

with_float32_head float32-head
rolltape diff trainer float32-head
