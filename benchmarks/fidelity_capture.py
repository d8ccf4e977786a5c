"""Real queries, keys and values: V-JEPA 2, a pretrained video transformer with full 3-D attention, reads a clip."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

MODEL = "facebook/vjepa2-vitl-fpc64-256"
LAYERS = (1, 4, 8, 12, 16, 20)
FRAME_STEP = 2
GRID_THW, LARGE_GRID_THW = (16, 24, 24), (32, 48, 48)  # a token is two frames of 16x16 pixels
PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)


def read_clip(video: Path, grid_thw: tuple[int, int, int]) -> Tensor:
    """(frames, 3, height, width): the centre square of the video's first frames, normalised as in training."""
    import av

    needed = 2 * grid_thw[0] * FRAME_STEP
    try:
        with av.open(str(video)) as container:
            decoded = container.decode(video=0) if container.streams.video else ()
            frames = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(decoded, 0, needed, FRAME_STEP)]
    except av.FFmpegError as error:
        raise ValueError(f"Cannot read {video} as a video: {error.strerror}. Give a file such as an MP4.") from error
    if len(frames) < 2 * grid_thw[0]:
        raise ValueError(f"{video} is too short. Give a video of at least {needed} frames.")
    clip = torch.stack([torch.from_numpy(frame) for frame in frames]).permute(0, 3, 1, 2)
    side = min(clip.shape[2:])
    top, left = ((size - side) // 2 for size in clip.shape[2:])
    square = clip[:, :, top : top + side, left : left + side] / 255
    resized = torch.nn.functional.interpolate(square, 16 * grid_thw[1], mode="bilinear", antialias=True)
    return (resized - torch.tensor(PIXEL_MEAN)[:, None, None]) / torch.tensor(PIXEL_STD)[:, None, None]


@torch.inference_mode()
def capture(clip: Tensor, device: torch.device) -> Tensor:
    """(3, layers, heads, tokens, dim) on the CPU: q, k and v of `LAYERS`, after the rotary embedding."""
    from transformers import AttentionInterface, VJEPA2Model

    seen: list[Tensor] = []

    def record(module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple:
        if module in recorded:
            seen.append(torch.cat([q, k, v]).to(v.dtype).cpu())
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2), None

    AttentionInterface.register("record", record)
    # The rotary embedding takes its grid from `crop_size`, not from the input.
    encoder = VJEPA2Model.from_pretrained(MODEL, crop_size=clip.shape[3], attn_implementation="record").encoder
    encoder.layer = encoder.layer[: max(LAYERS) + 1]
    recorded = [encoder.layer[layer].attention for layer in LAYERS]
    with torch.autocast(device.type, enabled=device.type == "cuda"):
        encoder.to(device)(clip[None].to(device))
    return torch.stack(seen, 1)
