#!/bin/sh
# One side computes its lm_head in bfloat16. The rest of the model stays in float32, so that the head is all that
# differs. transformers can be run that way and vLLM cannot, so it plays the candidate here, on the rollouts that
# no update interrupted.
. "$(dirname "$0")/common.sh"

untouched='weight_version = last_weight_version'
replay bfloat16-head --engine transformers --where "$untouched" --set head_dtype=bfloat16
show_fault bfloat16-head
replay float32-head --engine transformers --where "$untouched" --set head_dtype=float32
rolltape diff baseline float32-head
