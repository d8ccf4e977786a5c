"""One sampling run of a patched model: it sets up each model call, and ends with the report."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ...backends.caches import release_memory
from ...backends.dense.backend import Backend
from ...backends.sparse.method import SparsePass
from ...backends.sparse.model_call import ExpectedSequence, ModelCall, Prompt
from ...backends.sparse.report import Report, Summary
from ...backends.sparse.schedule import Schedule
from ...backends.sparse.sparse_settings import SparseSettings
from .. import host
from ..methods import METHODS, method_of
from .dense_route import DenseRoute
from .families import Conds, UnknownSequence, recognise
from .hook import Router, override_name
from .host_call import Attention

WRAPPER_KEY = "attention_backends"
REPORT_EVENT = "attention_backends.report"
TAKEN_ELSEWHERE = (
    "in the sparse steps another node took the video self-attention, or skipped it. Remove one of the two."
)

logger = logging.getLogger("attention_backends")

# Compiled models that miss the hook with a fresh graph too. Another reset would only cost them another compilation.
_never_hooked: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Patch:
    """What an Attention Backend node decided. ComfyUI caches it with the model, and reuses it for many runs."""

    choice: str  # as in the dropdown
    backend: Backend | None  # None: dense calls go where auto sends them
    settings: SparseSettings | None  # None: nothing is sparse
    strict: bool
    notices: tuple[str, ...]
    node_id: str | None
    shown: list[tuple[str | None, Summary]] = field(default_factory=list)  # the last prompt's id and reports

    def install(self, model: Any) -> Any:
        from comfy.patcher_extension import WrappersMP

        # Here and in `apply_model` the names are the host's, since another pack's wrapper may call by them.
        def outer_sample(
            sample: Any, noise: Tensor, latent_image: Tensor, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            return Run(self, sample.class_obj, sigmas).during(
                lambda: sample(noise, latent_image, sampler, sigmas, *args, **kwargs)
            )

        patched = model.clone()
        # Wrappers under one key run in the order they were added, which puts the last node on top.
        patched.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, outer_sample)
        return patched


class Run:
    def __init__(self, patch: Patch, guider: Any, sigmas: Tensor) -> None:
        self.patch = patch
        self.patcher = guider.model_patcher
        self.options = guider.model_options  # the guider's copy for this run alone
        self.report = Report()
        for notice in patch.notices:
            self.report.warn(notice)
        if kernels := host.checkpoint_kernels(self.patcher.model):
            self.report.warn(
                f"This checkpoint names its own attention kernel ({', '.join(kernels)}), which ComfyUI does not use "
                "while any attention node is active. Compare the speed with this node bypassed."
            )
        self.dense = DenseRoute(patch.backend, patch.strict)
        self.sparse = None
        if patch.settings is not None:
            sampling = self.patcher.get_model_object("model_sampling")
            schedule = Schedule(sigmas.tolist(), sampling.percent_to_sigma)
            self.sparse = method_of(patch.settings).run(patch.settings, schedule, self.report, patch.strict)
        self.has_steps = len(sigmas) > 1
        self.has_later_node = False
        self.other_override: Attention | None = None
        self.compiled_inputs: set[Hashable] = set()

    def during(self, sample: Callable[[], Tensor]) -> Tensor:
        from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

        add_wrapper_with_key(WrappersMP.APPLY_MODEL, WRAPPER_KEY, self.apply_model, self.options, is_model_options=True)
        finished = False
        try:
            samples = sample()
            finished = True
            return samples
        finally:
            release_memory()
            self._publish(finished)

    def apply_model(
        self,
        apply: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conds: Any,
    ) -> Tensor:
        """The hook is filled here and not when the node runs, so that no later node can push it out."""
        network, all_conds = apply.class_obj.diffusion_model, conds | {"c_crossattn": c_crossattn}
        options = transformer_options or {}
        sparse, double_layers = self._sparse_pass(network, x, t, all_conds, options)
        router = Router(self.report, self.dense, sparse, double_layers)
        options = router.install(options)
        self.other_override = router.other_override
        # Each attempt gets a copy, since models write their block number into the options.
        output = apply(x, t, c_concat, c_crossattn, control, dict(options), **conds)
        self.has_later_node = not router.is_outermost
        if (
            router.is_outermost
            and self._graph_is_unchecked(x, all_conds)
            and _missed_hook(router, network, x, all_conds)
        ):
            torch.compiler.reset()
            output = apply(x, t, c_concat, c_crossattn, control, dict(options), **conds)
            if _missed_hook(router, network, x, all_conds):
                _never_hooked.add(self.patcher)
            else:
                self.report.note("torch.compile had a graph from before this patch, so the model was compiled again.")
        if sparse is not None:
            sparse.finish()
        return output

    def _sparse_pass(
        self, network: Any, x: Tensor, sigma: Tensor, conds: Conds, options: dict[str, Any]
    ) -> tuple[SparsePass[Any] | None, int]:
        if self.sparse is None:
            return None, 0
        model = None
        try:
            model = recognise(network)
            sequence: ExpectedSequence | str = model.sequence(x.shape, conds)
            self.sparse.settings.check_fit(model.size)  # a guider may bring a second model, which the node never saw
        except UnknownSequence as unknown:
            sequence = str(unknown)
        kinds = options.get("cond_or_uncond", [0])
        prompts = (Prompt(key, kind == 0) for key, kind in zip(options.get("uuids", kinds), kinds, strict=False))
        model_call = ModelCall(model.size if model else None, sequence, float(sigma.max()), tuple(prompts))
        return self.sparse.start(model_call), model.double_layers if model else 0

    def _graph_is_unchecked(self, x: Tensor, conds: Conds) -> bool:
        """TorchCompileModel drops its guards on the options, so a graph made without the hook is used again.

        Only the first call with given shapes is judged: step caches skip later ones on purpose.
        """
        if "torch_compile_kwargs" not in self.options or self.patcher in _never_hooked:
            return False
        inputs = x.shape, *((name, getattr(value, "shape", None)) for name, value in conds.items())
        if inputs in self.compiled_inputs:
            return False
        self.compiled_inputs.add(inputs)
        return True

    def _warn_of_no_effect(self) -> None:
        report, patch = self.report, self.patch
        if self.other_override is not None and not report.calls_to(name := override_name(self.other_override)):
            report.warn(f"No call reached {name}, because Attention Backend took them all. Remove one of the two.")
        reasons = {reason for _, reason in report.calls}
        if not report.calls and self.has_later_node:
            report.warn("No call reached this node. The Attention Backend node after it gets each call first.")
        elif not report.calls:
            report.warn(
                "This node had no effect: the attention hook was never called. Either this model does not use "
                "ComfyUI's hook, or another node replaces its attention."
            )
        elif patch.backend is not None and "" not in reasons:
            report.warn(f"{patch.choice} could take none of this model's calls. The report gives the reasons.")
        elif self.sparse is not None and self.sparse.reached_schedule and not self.sparse.sparse_steps:
            why = "; ".join(sorted(reasons - self.sparse.routine_reasons))
            report.warn(f"No call was sparse: {why or TAKEN_ELSEWHERE}")
        # Of two chained samplers, one may well have no sparse step.
        elif self.sparse is not None and self.sparse.misses_whole_schedule:
            report.warn("No call was sparse: no step lies between start_percent and end_percent. Set them wider apart.")

    def _publish(self, finished: bool) -> None:
        patch, report, sparse = self.patch, self.report, self.sparse
        if finished and self.has_steps:
            self._warn_of_no_effect()
        summary = report.summary(patch.choice, finished, *(sparse.facts() if sparse else ()))
        # One node may feed several samplers of a prompt, and shows them all.
        prompt = host.prompt_id()
        patch.shown[:] = [*(entry for entry in patch.shown if prompt and entry[0] == prompt), (prompt, summary)]
        event = {
            "node": patch.node_id,
            "prompt": prompt,
            "text": "\n\n".join(str(each) for _, each in patch.shown),
            "runs": [asdict(each) for _, each in patch.shown],
            "notices": list(summary.notices),
            **dict.fromkeys(METHODS),
            **({sparse.name: sparse.details()} if sparse else {}),
        }
        logger.log(logging.WARNING if summary.notices else logging.INFO, str(summary), extra={"report": event})
        host.send_to_editor(REPORT_EVENT, event)


def _missed_hook(router: Router, network: Any, x: Tensor, conds: Conds) -> bool:
    try:
        # Where only the blocks are compiled, a text refiner still reaches the hook.
        return router.most_keys < math.prod(recognise(network).sequence(x.shape, conds).grid_thw)
    except UnknownSequence:
        return router.most_keys == 0
