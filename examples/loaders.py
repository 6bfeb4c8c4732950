"""What the experiments' data modules share."""

from torch.utils.data import DataLoader, DistributedSampler


def whole(split, batch_size):
    """Give each rank every sample. Sharing them out would repeat some, and so bend the score."""
    sampler = DistributedSampler(split, num_replicas=1, rank=0, shuffle=False)
    return DataLoader(split, batch_size, sampler=sampler)
