"""Every number that the verdict depends on, apart from the prior, which benchmarks/noise fits into prior.json.

"The corpus" is tests/support/corpus. docs/verdict.md explains how each number is used.
"""

from dataclasses import dataclass

# The chance of a false `diverged`. Half goes to single rollouts, and a quarter each to the whole pair and its groups.
FALSE_ALARMS = 0.01

# --- The noise model

# The share of healthy tokens that are above the noise floor. This defines the floor.
ABOVE_FLOOR = 1e-3
# A certain token's floor, as a share of an unlikely token's.
CERTAIN_SHARE = 0.02
# A healthy pair's noise may be this many times the model's: real engines are within 15% of a measurement,
# and a prior also has to cover models that it was not fitted to.
MEASURED_SLACK, PRIOR_SLACK = 1.5, 1.75
# In nats. Smaller deltas cannot move a trainer, so no floor is lower, whatever float32 kernels give.
LOWEST_FLOOR = 1e-3
# Two engines that are quantized alike, over bfloat16. An estimate.
QUANTIZED_FACTOR = 2.0
# Sides that round independently agree within EQUAL_NATS on under 5% of doubtful tokens. If more than SHARED_ROUNDING
# do, the sides share kernels or compute in float32, and a quiet group says nothing about how loud another may be.
EQUAL_NATS, SHARED_ROUNDING = 1e-4, 0.1
DOUBTFUL_BELOW = 0.9
# No rounding gives a delta of this many nats, so a control that has one is broken.
BROKEN_CONTROL = 30.0
# Fewer differing tokens than this measure a level of noise to no better than 15%.
FEWEST_MEASURED = 100

# --- First divergences

# A token's height is its |delta| in floors. One above the floor is a divergence when it is higher than SPIKE, or opens
# a window of tokens whose typical height is above the limit for that width. The corpus reaches 1.0 and 0.32 there.
SPIKE = 2.3
SHORT_WINDOW, LONG_WINDOW = 4, 32
WINDOW_LIMITS = {SHORT_WINDOW: 1.1, LONG_WINDOW: 0.5}
# A run begins where the short window has reached this share of its limit.
OPENING = 0.55
# Beyond this length the limits rise, so that a long healthy rollout is flagged no more often than a short one.
USUAL_LENGTH = 128
# Healthy heights above h thin out as h ** -power. The corpus has powers from 4 (experts) to 6 for single tokens. A pair
# shows its own in its tallest TAIL_SHARE of tokens, within these bounds; the usual one counts as POWER_TOKENS of them.
SPIKE_POWER, POWER_BOUNDS, POWER_TOKENS = 5.0, (3.0, 7.0), 20
TAIL_SHARE = 0.01
# In nats at temperature 1. A tail ends somewhere: this is five times the corpus's largest healthy delta.
GROSS_NATS = 12.0
# Extrapolating a tail is rough, so this many times as many spikes are allowed.
TAIL_SLACK = 4.0
# For windows the corpus gives only a bound: none of its rollouts is flagged.
WINDOW_RATE, WINDOW_POWER = 0.01, 8.0
# The share of tokens for which rounding may move the sampled token, or another, across the edge of a kept set, for
# each nat of floor. bfloat16 flips 1.3% of tokens at a top-p of 0.8.
EDGE_FLIP_RATE, EDGE_SHIFT_RATE = 0.1, 0.5

# --- Tests of groups of tokens


@dataclass(frozen=True)
class Margin:
    """How far a healthy group may be from the rest of its pair, however many tokens there are."""

    bias: float  # its mean delta, over the pair's mean |delta|
    ratio: float  # its noise, over the rest's


# Each is above the widest healthy group of its kind in the corpus, except that the corpus has one weight version.
SAME_TRAFFIC = Margin(0.2, 1.2)
OTHER_TRAFFIC = Margin(0.2, 1.5)
OTHER_WEIGHTS = Margin(0.2, 2.0)
OTHER_TEMPERATURE = Margin(0.4, 2.0)
ONE_POSITION = Margin(1.0, 2.0)
ONE_TOKEN = Margin(1.5, 3.0)
# Rollouts that all part at one position may do so by this many times their later noise, and by this many standard
# errors more. Halving one layer's attention there gives 2 to 4. Healthy pairs seldom part like that, so a few do.
ONSET_MARGIN, ONSET_ERRORS = 1.25, 0.75
# Fewer prompts, or rollouts that part, than this show no pattern.
FEWEST_PROMPTS = 8
# Rounding flattens the distributions of the side that has it, by up to 0.7% in the corpus. The healthy error in
# temperature is the first, and for each nat of the flatter side's noise the second.
TEMPERATURE_MARGIN, FLATTENING = 0.002, 0.075
# Past this noise, in nats, flattening grows no more, but the test itself errs either way: by 1.7% at a noise of 0.95.
LOUD, LOUD_ERROR = 0.15, 0.03
# The slope that the temperature test finds for an error of 1. It lacks the entropies, which would make it 1.
TEMPERATURE_SLOPE = 0.47
# Sampling favours tokens whose rounding went up, which lowers the mean delta by the KL. Greedy and truncated sampling
# from other logprobs than the reported ones add up to this many KLs.
SKEWED_KLS = 3.0
# Few prompts say little about their own variance, so the corpus's counts as GUESS_PROMPTS more. These are its
# deviations over the mean |delta|: of a token's delta and a prompt's mean one, and of their sizes.
GUESS_PROMPTS = 16
TOKEN_DEVIATION = 1.65
BIAS_DEVIATIONS, NOISE_DEVIATIONS = (TOKEN_DEVIATION, 0.08), (1.3, 0.15)

# --- The verdict

# The KL between the sides. verl masks a sequence above 0.01, and prime-rl calls a run healthy below 0.015. A delta
# counts for 2 nats at most, beyond which every usual correction has clipped the token.
TOLERATED_KL, HARMFUL_NATS = 0.02, 2.0
# With a smaller share of its tokens compared, a pair is inconclusive.
LEAST_COMPARED = 0.5
