"""Models of ComfyUI's own classes with random weights, sampled in this process: no download and no server."""

import logging
import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class NotInThisHost(Exception):
    """This ComfyUI is older than the model."""


def start_host(root: Path) -> None:
    """Make `comfy` importable. Without a GPU it has to be told so before its first import."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(root))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    args.use_pytorch_cross_attention = True


def randn(name: str, *shape: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(zlib.crc32(name.encode())), device=device)


def _randomize(module: torch.nn.Module) -> None:
    """Unit-gain weights, norm scales near 1 and open gates, so that attention shows in the result."""
    for name, weight in module.state_dict().items():
        if not weight.is_floating_point():
            continue
        noise = randn(name, *weight.shape, device=weight.device)
        if name.endswith("inv_freq"):
            weight.copy_(10000.0 ** -(torch.arange(weight.numel()) / weight.numel()))
        elif name.endswith(("modulation", "scale_shift_table")):
            weight.copy_(0.5 * noise)
        elif name.endswith("bias"):
            weight.copy_(0.02 * noise)
        else:
            weight.copy_(1 + 0.1 * noise if weight.ndim <= 1 else noise / math.sqrt(weight[0].numel()))


def build(kind: str, config: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """A MODEL. `kind` names a class in `comfy.supported_models`."""
    import comfy.model_management
    import comfy.model_patcher
    import comfy.supported_models

    if not hasattr(comfy.supported_models, kind):
        raise NotInThisHost(kind)
    model_config = getattr(comfy.supported_models, kind)(config)
    model_config.unet_config.update(config)
    model_config.set_inference_dtype(dtype, None)
    device = comfy.model_management.get_torch_device()
    model = model_config.get_model({}, "", device=device)
    with torch.no_grad():
        _randomize(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, load_device=device, offload_device=torch.device("cpu"))


def wan_config(heads: int, **changes: Any) -> dict[str, Any]:
    config = {"image_model": "wan2.1", "model_type": "t2v", "dim": 128 * heads, "num_heads": heads}
    return config | {"ffn_dim": 256, "num_layers": 2, "in_dim": 16, "out_dim": 16} | changes


def sample_wan(model: Any, grid_thw: Sequence[int], steps: int) -> Tensor:
    """Euler steps with one prompt, so that a step is one call of the model."""
    import comfy.sample

    latent = torch.zeros(1, 16, grid_thw[0], 2 * grid_thw[1], 2 * grid_thw[2])
    prompt = [[randn("prompt", 1, 512, 4096), {}]]
    noise = comfy.sample.prepare_noise(latent, 0)
    with torch.inference_mode():
        return comfy.sample.sample(
            model, noise, steps, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True, seed=0
        )


@contextmanager
def collected_reports() -> Iterator[list[dict[str, Any]]]:
    """Every report that the pack makes meanwhile, as the frontend would receive it."""
    reports: list[dict[str, Any]] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reports.append(vars(record)["report"])

    logger, collector = logging.getLogger("attention_backends"), Collector()
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    try:
        yield reports
    finally:
        logger.removeHandler(collector)
