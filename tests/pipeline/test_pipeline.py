import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_kit import CheckpointError, EMACallback, TrainableOnlyCheckpoint, load_weights
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("original") / "one.ckpt", Model()
    fit(model, EMACallback(0.8), TrainableOnlyCheckpoint(save_base=False)).save_checkpoint(path)
    return path, averaged(model)


def rewritten(path, **changes):
    checkpoint = torch.load(path)
    checkpoint["lightning_kit"].update(changes)
    torch.save(checkpoint, "bad.ckpt")


def flip_in_a_tensor(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["state_dict"]["head.3.weight"].numpy().tobytes())] ^= 1
    Path("bad.ckpt").write_bytes(data)


def other_zip(_):
    with zipfile.ZipFile("bad.ckpt", "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_in_a_tensor, "fails its checksum"),
        (lambda path: Path("bad.ckpt").write_bytes(path.read_bytes()[:5000]), "is truncated"),
        (lambda path: Path("bad.ckpt").touch(), "is empty"),
        (lambda path: Path("bad.ckpt").write_text("epoch,loss"), "is not a checkpoint"),
        (other_zip, "is not a checkpoint"),
        (lambda path: torch.save([1], "bad.ckpt"), "is not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, "bad.ckpt"), "is not a checkpoint"),
        (lambda path: Path("bad.ckpt").mkdir(), "is a folder"),
        (
            lambda path: torch.save({**torch.load(path), "state_dict": {"a": print}}, "bad.ckpt"),
            "pickled objects",
        ),
        (lambda path: rewritten(path, format=2), "format 2.*Upgrade"),
        (lambda path: rewritten(path, base={"tensors": 3}), "base.tensors is not valid"),
    ],
)
def test_each_fault_has_its_own_error_in_and_out_of_the_trainer(original, damage, message):
    damage(original[0])
    model = Model()
    with pytest.raises(CheckpointError, match=message):
        load_weights(model, "bad.ckpt")
    with pytest.raises(CheckpointError, match=message):
        make_trainer(EMACallback()).test(model, loader(1), ckpt_path="bad.ckpt")
    assert_identical(weights(model), weights(Model()))


def test_unknown_descriptive_section_is_skipped(original):
    rewritten(original[0], from_the_future={"a": 1})
    load_weights(model := Model(), "bad.ckpt")
    assert_identical(weights(model), original[1])


@settings(max_examples=400)
@given(st.data())
def test_any_damage_is_refused_or_harmless(original, data):
    content = bytearray(original[0].read_bytes())
    # The zip's directory, at the end, is small and has no checksum, so it gets half of the tries.
    position = data.draw(
        st.integers(0, len(content) - 1) | st.integers(len(content) - 4000, len(content) - 1)
    )
    content[position] ^= 1 << data.draw(st.integers(0, 7))
    Path("bad.ckpt").write_bytes(content[: data.draw(st.sampled_from([None, None, None, position]))])
    model, expected = Model(), weights(Model())
    with suppress(CheckpointError):
        load_weights(model, "bad.ckpt")
        expected = original[1]
    assert_identical(weights(model), expected)
