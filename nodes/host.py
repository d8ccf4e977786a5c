"""What the pack asks of the running ComfyUI. Features are looked for, never versions."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .host_call import Attention

REPORT_EVENT = "attention_backends.report"

# What ComfyUI picks by itself. Any other function is there because the user asked for it.
_DEFAULT_ATTENTION = frozenset({"attention_pytorch", "attention_xformers", "attention_sub_quad", "attention_basic"})


def function_name(function: Attention) -> str:
    return getattr(function, "__qualname__", type(function).__name__).replace(".<locals>", "")


def is_users_choice(function: Attention) -> bool:
    """Whether the host's attention function comes from a launch flag, such as --use-sage-attention."""
    from comfy.cli_args import args

    return args.use_quad_cross_attention or function_name(function) not in _DEFAULT_ATTENTION


def unrecorded_allocations() -> Callable[[], AbstractContextManager]:
    """Newer hosts record a model call's allocations and replay them. Ours vary, and some outlive the call."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)


def prompt_id() -> str | None:
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    return context and context.prompt_id


def send_report(report: dict[str, Any]) -> None:
    """To the browser that queued the prompt, if this process is a server."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None:
        return
    running, _ = server.prompt_queue.get_current_queue_volatile()
    # Node ids repeat between open workflows. API clients may put anything here, or nothing.
    try:
        workflow = running[0][3]["extra_pnginfo"]["workflow"]["id"]
    except (LookupError, TypeError):
        workflow = None
    server.send_sync(REPORT_EVENT, report | {"workflow": workflow}, server.client_id)
