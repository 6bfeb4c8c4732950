"""WatchCallback on two ranks. Every `check_*` runs on each rank, and asserts by itself."""

import math
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.data import DataLoader

from lightning_kit import LightningKitError, WatchCallback
from lightning_kit.core.versions import cut_locally
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.backends.dtensor import DTensorBackend
from lightning_kit.watch.statistics import summarize
from tests.distributed.models import local


class Uneven(pl.LightningModule):
    """Odd sizes, a layer whose bins are sampled, and a last layer that leaves one rank an empty shard."""

    def __init__(self, shard=False, depth=1):
        super().__init__()
        self.shard = shard
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            middle = [nn.Linear(7, 7) for _ in range(depth)]
            self.net = nn.Sequential(
                nn.Linear(301, 257), nn.Tanh(), nn.Linear(257, 7), *middle, nn.Linear(7, 1)
            )

    def configure_model(self):
        if self.shard:
            fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Board(pl.loggers.TensorBoardLogger):
    """Keeps in memory what it is sent, on whichever rank that happens."""

    def __init__(self):
        super().__init__("board", version=0)
        self.rows, self.histograms = {}, {}

    @property
    def experiment(self):
        return self

    def add_histogram_raw(self, tag, global_step, **fields):
        self.histograms[global_step, tag] = fields

    def log_metrics(self, metrics, step=None):
        self.rows[step] = metrics

    def log_hyperparams(self, *arguments):
        pass

    def save(self):
        pass

    def finalize(self, status):
        pass


def rank():
    """Known before the first fit has set up the process group."""
    return pl.utilities.rank_zero_only.rank


def samples():
    return torch.randn(16, 301, generator=torch.Generator().manual_seed(1))


def train(make_trainer, model, callback, logger):
    own = DataLoader(samples()[rank() :: 2], batch_size=4)
    options = {"max_epochs": 2, "use_distributed_sampler": False, "num_sanity_val_steps": 1}
    make_trainer(callback, logger=logger, **options).fit(model, own, own)


def check_watch_describes_whole_tensors_from_rank_zero(make_trainer, shard):
    board = Board()
    train(make_trainer, Uneven(shard), WatchCallback("all", 1), board)
    if rank():
        assert not board.rows
        assert not board.histograms
        return

    model = Uneven()
    optimizer = model.configure_optimizers()
    assert list(board.rows) == [0, 1, 2, 3]
    for step, batch in enumerate(samples().split(8) * 2):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        expected = {"grad_norm/total": nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()}
        for name, parameter in model.named_parameters():
            gradient, size = parameter.grad.double().norm().item(), parameter.double().norm().item()
            expected |= {f"grad_norm/{name}": gradient, f"param_norm/{name}": size}
            expected[f"update_ratio/{name}"] = 0.01 * gradient / size
            for kind, tensor in (("gradients", parameter.grad), ("parameters", parameter)):
                (alone,), sent = (
                    summarize([tensor], Backend(), histograms=True),
                    board.histograms[step, f"{kind}/{name}"],
                )
                assert (sent["min"], sent["max"]) == pytest.approx(
                    (alone.low, alone.high), rel=1e-4, abs=1e-7
                )
                assert sent["num"] == tensor.numel()
                # Ranks add in another order, which can move an element over the edge of a bin.
                moved = sum(abs(a - b) for a, b in zip(sent["bucket_counts"], alone.counts, strict=True))
                assert moved <= 2 + tensor.numel() * 5e-4
        assert board.rows[step] == pytest.approx(expected, rel=1e-3)
        optimizer.step()


def check_watch_logs_the_gradient_that_a_private_optimizer_used(make_trainer, shard):
    class Private(torch.optim.SGD):
        def step(self, closure):
            closure()
            local(self.param_groups[0]["params"][-1].grad).fill_(3)  # Sharded, this bias is on one rank.
            super().step()

    model, board = Uneven(shard), Board()
    model.configure_optimizers = lambda: Private(model.parameters(), lr=0.01)
    train(make_trainer, model, WatchCallback(log_freq=1), board)
    assert [row["grad_norm/net.4.bias"] for row in board.rows.values()] == ([] if rank() else [3] * 4)


def check_watch_collectives_do_not_grow_with_the_model(make_trainer, shard):
    def count(depth, log_freq):
        # Rank zero alone has a logger, as some scripts arrange it.
        logger = Board() if rank() == 0 else False
        with (
            mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as reductions,
            mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
        ):
            train(make_trainer, Uneven(shard, depth), WatchCallback("all", log_freq), logger)
        return reductions.call_count

    unwatched = count(1, 100)
    assert count(1, 4) - unwatched == count(9, 4) - unwatched == (4 if shard else 0)


def check_watch_activations_are_those_of_rank_zeros_batch(make_trainer, shard):
    board, model, plain = Board(), Uneven(shard), Uneven(shard)
    train(make_trainer, model, WatchCallback(["gradients", "activations"], 1), board)
    train(make_trainer, plain, WatchCallback(None), Board())
    assert all(map(torch.equal, map(local, model.parameters()), map(local, plain.parameters())))
    if not rank():
        for name, length in (("net.0", 1), ("net.1", 2), ("net", 5)):
            output = Uneven().net[:length](samples()[:8:2])
            assert board.rows[0][f"activation_max/{name}"] == pytest.approx(output.abs().max().item())


def check_watch_raises_on_every_rank_for_a_nan_on_one(make_trainer, shard):
    class Spoiled(Uneven):
        def on_after_backward(self):
            if self.global_step == 2 and self.global_rank == 1:
                local(self.net[2].weight.grad)[0, :3] = math.nan

    model, board = Spoiled(shard), Board()
    with pytest.raises(LightningKitError, match=r"step 2, in the gradients of net\.2\.weight\."):
        train(make_trainer, model, WatchCallback(on_nonfinite="raise"), board)
    assert all(local(parameter).isfinite().all() for parameter in model.parameters())
    assert board.rows == ({} if rank() else {2: {"nonfinite/net.2.weight": 3}})


def check_watch_raises_for_a_nan_in_one_ranks_own_network(make_trainer, shard):
    outside = nn.Linear(1, 1, bias=False)

    class Borrowing(Uneven):
        def on_after_backward(self):
            outside.weight.grad = torch.full((1, 1), math.nan if rank() else 0.0)

        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), outside.weight], lr=0.01)

    model = Borrowing(shard)
    callback = WatchCallback(modules={"model": model, "outside": outside}, on_nonfinite="raise")
    with pytest.raises(LightningKitError, match=r"step 0, in the gradients of outside\.weight\."):
        train(make_trainer, model, callback, Board())


def check_watch_statistics_do_not_depend_on_the_layout(make_trainer, shard):
    if not distributed.is_initialized():
        train(make_trainer, Uneven(shard), WatchCallback(), Board())
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
    generator = torch.Generator().manual_seed(0)
    large, spoiled = torch.randn(2, 257, 301, generator=generator)
    spoiled[[0, -1], [0, -1]] = math.inf
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()]), (grid, [Replicate(), Shard(0)])]
    for tensor in (large, spoiled, large[:1, :5], large.reshape(1, -1)):
        forms = [cut_locally(tensor, *layout) for layout in layouts]
        forms += [tensor, DTensor.from_local(tensor / 2, line, [Partial()])]
        (alone,) = summarize([tensor], Backend(), histograms=True)
        for summary in summarize(forms, DTensorBackend(), histograms=True):
            assert summary.norm == pytest.approx(alone.norm)
            assert summary[1:] == alone[1:]
