"""How often a sparse run pays for its extras. The benchmarks weigh those costs by the same rates."""

# Choosing windows costs about a fifth of a sparse call, and the best windows drift slowly.
STEPS_PER_SELECTION = 5

# Shares no factor with the above, so the error is sampled on fresh and on ageing windows alike.
STEPS_PER_ERROR_SAMPLE = 3
