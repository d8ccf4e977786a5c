"""The row of adaptive sparse attention in the benchmark."""

from ...backends.adaptive import adaptive_executors
from ...backends.adaptive.adaptive_call import AdaptiveCall
from ...backends.adaptive.adaptive_run import AdaptiveRun
from ...backends.adaptive.adaptive_settings import AdaptiveSettings
from ...backends.contract import Call
from ..benchmark.contender import Contender, sparse_contender
from ..benchmark.shape import AttentionShape


def adaptive_contender(call: Call, shape: AttentionShape) -> Contender:
    defaults = AdaptiveSettings()
    adaptive = AdaptiveCall(call, defaults.density, shape.grid_thw, eight_bit=defaults.eight_bit)
    if (refusal := adaptive_executors.declines(call)) is not None:
        return Contender(AdaptiveRun.name, "sparse", refusal)
    if adaptive.is_dense:
        reason = f"{shape.tokens} tokens are too few to leave any out. Use a dense backend."
        return Contender(AdaptiveRun.name, "sparse", reason)
    executor = adaptive_executors.choose(adaptive)
    return sparse_contender(
        AdaptiveRun.name,
        executor,
        lambda: executor.attend(adaptive).output,
        f"Density {defaults.density:.2f}, with the time to group and draw.",
        is_small=shape.tokens < defaults.min_tokens,
    )
