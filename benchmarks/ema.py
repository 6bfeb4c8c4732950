"""Time one EMA update beside the installed peers and the limit: one `lerp_` over a flat fp32 tensor.

The tensor is as large as the average. From bf16, the peers that are faster keep a bf16 average, which stalls
at high decays. With small tensors, much of our time is the check that no weight has moved to other memory.
"""

from importlib.util import find_spec

import torch
from common import gpt2, options, seconds, small_tensors, table
from torch.optim import swa_utils

from lightning_kit import EMA

DECAY = 0.999


def averaged_model(model, **averaging):
    averaged = swa_utils.AveragedModel(model, **averaging)
    return lambda: averaged.update_parameters(model)


def peers(model):
    yield "swa_utils", averaged_model(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY))
    # What EMAWeightAveraging builds and calls.
    yield "Lightning", averaged_model(model, avg_fn=swa_utils.get_ema_avg_fn(DECAY), use_buffers=True)
    if find_spec("torch_ema"):
        from torch_ema import ExponentialMovingAverage

        yield "torch-ema", ExponentialMovingAverage(model.parameters(), DECAY).update
    if find_spec("ema_pytorch"):
        from ema_pytorch import EMA as Peer

        yield (
            "ema-pytorch",
            Peer(model, beta=DECAY, update_after_step=0, update_every=1, use_foreach=True).update,
        )


def measure(name, model, device):
    model.to(device)
    ema = EMA(model, DECAY)
    size = sum(tensor.numel() for tensor in ema.shadow.values())
    flat, target = torch.randn(size, device=device), torch.randn(size, device=device)
    jobs = {"limit": lambda: flat.lerp_(target, 1 - DECAY), "kit": ema.update, **dict(peers(model))}
    times = seconds(jobs)
    limit, ours = times.pop("limit"), times.pop("kit")
    others = ", ".join(f"{peer} {time / ours:.1f}x" for peer, time in times.items())
    return name, f"{ours * 1e3:.2f} ms", f"{ours / limit:.2f}x", others


if __name__ == "__main__":
    device = options(__doc__).device
    models = {
        "GPT-2 124M, fp32": gpt2,
        "GPT-2, bf16 into fp32": lambda: gpt2().bfloat16(),
        "GPT-2 with LoRA": lambda: gpt2(lora=True),
        "2,000 small tensors": small_tensors,
    }
    rows = [measure(name, build(), device) for name, build in models.items()]
    table(["Model", "Update", "Against the limit", "Peers' time against ours"], rows)
