"""Training and decoding with the PyTorch twin. Only a PyTorch side may import this."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.turns import Clock
from benchmarks.twin import Twin
from lmc.config import Config, ModelConfig

# In order of preference. With no others allowed, attention cannot fall back to a slow form unseen.
FLASH_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
# The first replays each token as a CUDA graph. With the second, Inductor writes its own matrix-vector products.
DECODING_OPTIONS = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}


def train(clock: Clock, config: Config, device: str, compiled: bool) -> None:
    """lmc's step: the same microbatches, clipping and AdamW, in bfloat16. The batch is already on the device."""
    optim, data = config.optim, config.data
    torch.set_float32_matmul_precision("high")  # TF32
    model = _build(config.model, data.length, device)
    text = torch.randint(config.model.vocab_size, (data.batch_size, data.length + 1), device=device)
    microbatches = [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in text.split(config.microbatch_rows())]
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, optim.learning_rate, (optim.beta1, optim.beta2), optim.eps, fused=True)
    objective = torch.compile(model.loss, dynamic=False) if compiled else model.loss

    clock.start(settle=torch.get_device_module(device).synchronize)
    while True:
        for tokens, targets in microbatches:
            with torch.autocast(device, torch.bfloat16), sdpa_kernel(FLASH_KERNELS, set_priority=True):
                loss = objective(tokens, targets)
            (loss / len(microbatches)).backward()
        torch.nn.utils.clip_grad_norm_(weights, optim.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(data.batch_size * data.length)


def decode(clock: Clock, config: ModelConfig, ids: list[int], count: int, device: str, compiled: bool) -> None:
    """`count` greedy tokens after `ids`, with weights in bfloat16. The prompt's one pass is never compiled."""
    model = _build(config, len(ids) + count, device).to(torch.bfloat16).requires_grad_(False)
    if device == "cuda":  # the float32 weights that were drawn first are no part of decoding
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    cache, step = model.empty_cache(), model.next_token
    if compiled:
        for layer in cache:
            for kept in layer:
                torch._dynamo.mark_static_address(kept)  # or writing to it would rule out a CUDA graph
        step = torch.compile(step, dynamic=False, options=DECODING_OPTIONS)

    clock.start()
    while True:
        clock.tick(len(greedy(model, step, cache, ids, count)))


@torch.no_grad()
def greedy(
    model: Twin, step: Callable[..., Tensor], cache: Sequence[Sequence[Tensor]], ids: list[int], count: int
) -> list[int]:
    """The tokens stay on the device until the last. `step` is `model.next_token`, compiled or not."""
    device = model.embed.weight.device
    tokens = [model.next_token(torch.tensor([ids], device=device), torch.arange(len(ids), device=device), cache)]
    position = torch.tensor([len(ids)], device=device)
    for _ in range(count - 1):
        torch.compiler.cudagraph_mark_step_begin()
        tokens.append(step(tokens[-1], position, cache).clone())  # a graph's next replay overwrites its result
        position += 1
    return torch.cat(tokens).flatten().tolist()


def _build(config: ModelConfig, length: int, device: str) -> Twin:
    torch.manual_seed(0)
    with torch.device(device):
        return Twin(config, length)
