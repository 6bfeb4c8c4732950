"""Streams whose place outlasts an epoch: read as Lightning alone reads them, and resumed exactly."""

import itertools
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from lightning_kit import ExactResume
from tests.helpers import make_trainer
from tests.resume_helpers import every_step, noise, saved_files


class Records(pl.LightningModule):
    """Each sample is its number, and a random number drawn as it was loaded."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["x"] if isinstance(batch, dict) else batch).view(-1, 2).tolist())
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def sample(number):
    worker = get_worker_info()
    return torch.tensor([number + 1000 * (worker.id if worker else 0), noise()])


class Place:
    place = passes = 0

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Endless(Place, IterableDataset):
    def __iter__(self):
        while True:
            self.place += 1
            yield sample(self.place)


class OwnIterator(Place, IterableDataset):
    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        return sample(self.place)


class Wrapping(Place, IterableDataset):
    """Goes on until its end, and then starts over: the pattern of torchdata's tutorial."""

    def __iter__(self):
        worker = get_worker_info()
        while self.place < (3 + 4 * worker.id if worker else 9):
            self.place += 1
            yield sample(100 * self.passes + self.place)
        self.place, self.passes = 0, self.passes + 1


class Restarting(Place, IterableDataset):
    """Starts each pass over, but for the first after a load."""

    is_loaded = False

    def load_state_dict(self, state):
        vars(self).update(state, is_loaded=True)

    def __iter__(self):
        if not self.is_loaded:
            self.place, self.passes = 0, self.passes + 1
        self.is_loaded = False
        while self.place < 9:
            self.place += 1
            yield sample(100 * self.passes + self.place)


class StartingAtTheLoad(Place, IterableDataset):
    """Starts every pass at the place that was loaded, as Hugging Face's streams do."""

    start = 0

    def load_state_dict(self, state):
        self.start = state["place"]

    def __iter__(self):
        for place in range(self.start + 1, 10):
            self.place = place
            yield sample(self.place)


class Numbers(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return sample(index)


class CountsItsReads(Place, Numbers):
    def __getitem__(self, index):
        self.place += 1
        return sample(self.place)


class EndlessSampler(Place, Sampler):
    def __iter__(self):
        while True:
            self.place += 1
            yield self.place


class OwnLoader:
    def __init__(self, stream):
        self.stream, self.state_dict, self.load_state_dict = stream, stream.state_dict, stream.load_state_dict

    def __iter__(self):
        return iter(self.stream)


class Subclass(DataLoader):
    def state_dict(self):
        return self.dataset.state_dict()

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


def stateful(kind, batch_size=2, **options):
    return lambda: StatefulDataLoader(kind(), batch_size, **options)


def persistent(kind, **options):
    return stateful(kind, num_workers=2, persistent_workers=True, **options)


def train(loader, *callbacks, path=None, model=Records, **options):
    pl.seed_everything(1 if path is None else 2)
    trainer = make_trainer(*callbacks, **{"max_epochs": 3, "limit_train_batches": 3, **options})
    trainer.fit(module := model(), loader(), ckpt_path=path)
    return trainer, module.seen


def numbers(seen):
    return [[number for number, _ in batch] for batch in seen]


def assert_goes_on(loader, pick=slice(None), **options):
    """From files of steps, and of the ends of epochs."""
    ends = ModelCheckpoint("saved", "{step:03d}-end", save_top_k=-1, save_on_train_epoch_end=True)
    _, whole = train(loader, ExactResume(), every_step(), ends, **options)
    assert numbers(whole) == numbers(train(loader, **options)[1])
    files = saved_files()[pick]
    assert files
    for path in files:
        step = int(path.name[5:8])
        assert train(loader, ExactResume(), path=path, **options)[1] == whole[step:], path
    return whole


LOADERS = {
    "endless": stateful(Endless),
    "own iterator": stateful(OwnIterator),
    "wrapping": stateful(Wrapping),
    "restarting": stateful(Restarting),
    "starting at the load": stateful(StartingAtTheLoad),
    "map-style": stateful(CountsItsReads),
    "sampler": lambda: StatefulDataLoader(Numbers(), 2, sampler=EndlessSampler()),
    "distributed sampler": lambda: StatefulDataLoader(
        Numbers(), 2, sampler=StatefulDistributedSampler(Numbers(), 1, 0, shuffle=False)
    ),
    "torch's loader": lambda: DataLoader(Endless(), 2),
    "subclass": lambda: Subclass(Endless(), 2),
    "own endless": lambda: OwnLoader(Endless()),
    "own restarting": lambda: OwnLoader(Restarting()),
    "own starting at the load": lambda: OwnLoader(StartingAtTheLoad()),
    "torchdata's nodes": lambda: nodes.Loader(nodes.IterableWrapper(Endless())),
    "several": lambda: {"x": StatefulDataLoader(Endless(), 2), "y": StatefulDataLoader(Wrapping(), 4)},
}
WITH_WORKERS = {
    "endless": stateful(Endless, num_workers=2),
    "sampler": lambda: StatefulDataLoader(Numbers(), 2, sampler=EndlessSampler(), num_workers=1),
    "persistent": persistent(Endless, snapshot_every_n_steps=4),
    "persistent own iterator": persistent(OwnIterator),
    "persistent restarting": persistent(Restarting),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_stream_goes_on_from_any_step(kind):
    assert_goes_on(LOADERS[kind], slice(None) if kind == "endless" else slice(1, 7))


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_stream_goes_on_with_workers(kind):
    assert_goes_on(WITH_WORKERS[kind], slice(2, 5, 2), max_epochs=2)


@pytest.mark.parametrize(
    "loader",
    [*map(stateful, (Wrapping, Restarting, StartingAtTheLoad)), persistent(Wrapping)],
    ids=["wrapping", "restarting", "starting at the load", "persistent"],
)
def test_stream_that_is_read_to_its_end_begins_its_next_pass(loader):
    assert_goes_on(loader, slice(4, 8), limit_train_batches=None, max_epochs=2)


class Unsaved(IterableDataset):
    places = itertools.count()

    def __iter__(self):
        return map(sample, self.places)


def test_persistent_workers_keep_a_place_that_has_no_state():
    loader = partial(DataLoader, Unsaved(), 2, num_workers=1, persistent_workers=True)
    seen = numbers(train(loader, ExactResume())[1])
    assert seen == numbers(train(loader)[1]) == sorted(seen)


@pytest.mark.parametrize("loader", [stateful(Endless), persistent(Endless)], ids=["here", "in workers"])
def test_job_that_is_saved_after_each_fit_goes_on(loader):
    seen, path = [], None
    for steps in (3, 4, 6, 7):
        trainer, part = train(loader, ExactResume(0), path=path, max_steps=steps)
        trainer.save_checkpoint(path := "job.ckpt")
        trainer.train_dataloader.load_state_dict({})  # Ends the workers that Lightning's save has started.
        seen += part
    assert seen == train(loader, ExactResume(0), max_steps=7)[1]


@pytest.mark.parametrize("streams", [lambda: [Endless()] * 3, lambda: [Endless(), Endless(), Endless()]])
def test_reloaded_loader_goes_on_only_if_it_has_the_same_stream(streams):
    class Reloading(Records):
        def setup(self, stage):
            self.streams = streams()

        def train_dataloader(self):
            return StatefulDataLoader(self.streams[self.current_epoch], 2)

    assert_goes_on(lambda: None, slice(2, 8), model=Reloading, reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("holder", [lambda loader: loader, lambda loader: loader.dataset])
def test_place_that_the_users_own_hooks_restore_is_not_skipped_to_twice(holder):
    class Restoring(Records):
        def setup(self, stage):
            self.loader = StatefulDataLoader(Endless(), 2)

        def train_dataloader(self):
            return self.loader

        def on_save_checkpoint(self, checkpoint):
            checkpoint["place"] = holder(self.loader).state_dict()

        def on_load_checkpoint(self, checkpoint):
            holder(self.loader).load_state_dict(checkpoint["place"])

    assert_goes_on(lambda: None, slice(1, 5), model=Restoring)


def test_epoch_that_a_start_hook_sets_is_not_overwritten():
    class Setting(Records):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.passes = 7 * self.current_epoch

    assert_goes_on(stateful(Wrapping), slice(2, 6), model=Setting)


def test_state_that_needs_pickle_stays_out_of_a_file_in_which_lightning_has_none():
    class WithArray(StartingAtTheLoad):
        def state_dict(self):
            return {**super().state_dict(), "order": np.arange(3)}

    assert_goes_on(lambda: DataLoader(WithArray(), 2), slice(4, 5))


def test_file_without_the_places_of_streams_still_resumes():
    _, whole = train(LOADERS["own endless"], ExactResume(), every_step())
    checkpoint = torch.load(path := saved_files()[4])
    for own in checkpoint["lightning_kit"]["resume"]["ranks"]:
        del own["streams"], own["built_in_epoch"]
    torch.save(checkpoint, path)
    assert train(LOADERS["own endless"], ExactResume(), path=path)[1] == whole[5:]


def rows(shards):
    for shard in shards:
        yield from ({"number": 10 * shard + row} for row in range(6))


def as_batch(examples):
    return torch.stack([sample(example["number"]) for example in examples])


@pytest.mark.parametrize("limit", [3, None])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_hugging_face_stream(limit, workers, sets_epoch):
    datasets = pytest.importorskip("datasets")

    def loader():
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})
        return StatefulDataLoader(stream.shuffle(0, buffer_size=4), 6, collate_fn=as_batch, **workers)

    class Streaming(Records):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch if sets_epoch else 0)

        on_train_start = on_train_epoch_start

    assert_goes_on(loader, slice(2, 7), model=Streaming, limit_train_batches=limit)


@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_dataset_around_a_hugging_face_stream(keeps_iterator):
    datasets = pytest.importorskip("datasets")

    class Around(IterableDataset):
        def __init__(self):
            self.stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})
            self.state_dict, self.rows = self.stream.state_dict, None

        def load_state_dict(self, state):
            self.stream.load_state_dict(state)
            self.rows = None

        def __iter__(self):
            self.rows = (keeps_iterator and self.rows) or iter(self.stream)
            return (sample(row["number"]) for row in self.rows)

    assert_goes_on(stateful(Around))


def test_dataset_whose_state_takes_arguments_is_not_asked_for_it():
    class Told(StartingAtTheLoad):
        def state_dict(self, samples_yielded):
            raise AssertionError

    assert_goes_on(lambda: DataLoader(Told(), 2), slice(4, 5))


@pytest.mark.parametrize("limit", [3, None])
def test_litdata_stream(limit, tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    streaming = pytest.importorskip("litdata.streaming")
    cache = streaming.Cache(str(tmp_path / "data"), chunk_size=4)
    for number in range(12):
        cache[number] = torch.tensor([number, 0.0])
    cache.done()
    cache.merge()

    def loader():
        dataset = streaming.StreamingDataset(str(tmp_path / "data"), shuffle=True)
        return streaming.StreamingDataLoader(dataset, batch_size=2)

    assert_goes_on(loader, limit_train_batches=limit)
