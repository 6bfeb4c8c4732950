"""The names of logged metrics."""

_LOADER = "/dataloader_idx_"


def with_suffix(metric: str, weights: str) -> str:
    """A metric's name on another set of weights. Lightning looks for a loader's number at the very end."""
    name, separator, loader = metric.partition(_LOADER)
    return f"{name}_{weights}{separator}{loader}"
