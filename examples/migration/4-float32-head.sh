#!/bin/sh
# An engine in bfloat16 rounds its logits, and a trainer with a float32 lm_head does not. The new engine plays both
# parts, so that the head is all that differs.
. "$(dirname "$0")/common.sh"

in_bfloat16() {
    replay "$@" --engine "$NEW" --weight-version 1 --set dtype=bfloat16 --set logprobs_mode=processed_logprobs \
        --set enable_prefix_caching=false
}

in_bfloat16 trainer --set head_dtype=float32
in_bfloat16 bfloat16-head
# The built-in floor for bfloat16 allows for a rounded head. A trace as its own control allows for no rounding.
show_fault trainer bfloat16-head --control trainer
# In the trainer's own batches: on some processors, others would change bfloat16's rounding too.
in_bfloat16 float32-head --set head_dtype=float32
rolltape diff trainer float32-head --control trainer
