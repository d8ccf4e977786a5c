"""What the pack asks of the running ComfyUI. Features are looked for, never versions."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from .routing.host_call import Attention

# What ComfyUI picks by itself. Any other function is there because the user asked for it.
_DEFAULT_ATTENTION = frozenset({"attention_pytorch", "attention_xformers", "attention_sub_quad", "attention_basic"})


def function_name(function: Attention) -> str:
    return getattr(function, "__qualname__", type(function).__name__).replace(".<locals>", "")


@lru_cache(maxsize=16)
def is_users_choice(function: Attention) -> bool:
    """Whether the host's attention function comes from a launch flag, such as --use-sage-attention."""
    from comfy.cli_args import args

    return args.use_quad_cross_attention or function_name(function) not in _DEFAULT_ATTENTION


def checkpoint_kernels(model: Any) -> list[str]:
    """Newer hosts let a checkpoint choose a kernel for each layer. They never tell an override of that choice."""
    choices = (getattr(module, "comfy_attention", None) for module in model.modules())
    return sorted({method for choice in choices if (method := getattr(choice, "method", None))})


def unrecorded_allocations() -> Callable[[], AbstractContextManager]:
    """Newer hosts record a model call's allocations and replay them. Ours vary, and some outlive the call."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)


def prompt_id() -> str | None:
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    return context and context.prompt_id


def server() -> Any | None:
    """The PromptServer, if this process is one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def send_to_editor(event: str, payload: dict[str, Any]) -> None:
    """To the browser that queued the running prompt, if there is one."""
    if (prompt_server := server()) is None:
        return
    running, _ = prompt_server.prompt_queue.get_current_queue_volatile()
    # Node ids repeat between open workflows. API clients may put anything here, or nothing.
    try:
        workflow = running[0][3]["extra_pnginfo"]["workflow"]["id"]
    except (LookupError, TypeError):
        workflow = None
    prompt_server.send_sync(event, payload | {"workflow": workflow}, prompt_server.client_id)
