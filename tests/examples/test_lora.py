"""experiment=lora, on a tiny random GPT-2. One marked test downloads the real model."""

import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lightning_kit import ConfigError, read_metadata
from tests.examples.script import documented, example, run_here, run_in_new_process

TOPICS, OWN_FILE = documented("Fine-tune distilgpt2 with LoRA")
NOTES = "Today the café was naïve.\nIt cost 5 €.\n" * 40
lora = example("lora")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    example("random_gpt2").save_random_gpt2(folder, vocab_size=257, n_embd=64, n_layer=1, n_head=2)
    return str(folder)


def text(name, path, encoding="utf-8-sig"):
    return lora.Text(name, path, encoding, length=64, batch_size=4, held_out=24)


def printed_losses(printed):
    found = re.findall(r"^Test, (averaged|training|before).* loss ([\d.]+)", printed, re.MULTILINE)
    return {weights: float(loss) for weights, loss in found}


def check_run(name, printed):
    """The loss fell, the base is nowhere in the run, and PEFT alone gives the average's score."""
    run, losses = Path("outputs/topics"), printed_losses(printed)
    assert losses["averaged"] < losses["before"] - 0.05
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["best.ckpt", "last.ckpt"]
    assert (run / "checkpoints/last.ckpt").stat().st_size < 4e6
    assert "net.base_model.model.lm_head.weight" in read_metadata(run / "checkpoints/last.ckpt")["omitted"]
    assert re.search(r"It writes +'The \"with\" statement.+'", printed)

    tokens, base = text(name, None).test, AutoModelForCausalLM.from_pretrained(name)
    whole_size = float(re.search(r"instead of ([\d.]+) MB", printed)[1]) * 1e6
    assert whole_size == pytest.approx(4 * base.num_parameters(), rel=0.15)  # Tied weights count once.
    with torch.no_grad():
        assert base(tokens, labels=tokens).loss.item() == pytest.approx(losses["before"], abs=2e-4)
        tuned = PeftModel.from_pretrained(base, run / "adapter")
        assert tuned(tokens, labels=tokens).loss.item() == pytest.approx(losses["averaged"], abs=2e-4)
    assert abs(losses["averaged"] - losses["training"]) > 4e-4


def test_the_adapter_learns_and_works_in_peft_and_its_checkpoint_evaluates(tiny, capsys):
    settings = [*TOPICS, f"model.name={tiny}", "logger=csv", "trainer.max_steps=35"]
    score = run_here(*settings)
    check_run(tiny, capsys.readouterr().out)

    evaluate = [*settings, "run_name=null", "evaluate=outputs/topics/checkpoints/last.ckpt"]
    assert run_here(*evaluate) == score
    with pytest.raises(
        ConfigError, match="'lora_alpha': 16"
    ):  # The weights would fit, and mean other things.
        run_here(*evaluate, "model.lora.lora_alpha=32")
    with pytest.raises(ConfigError, match="'lora_alpha': 16"):
        run_here(*settings, "model.lora.lora_alpha=32")


@pytest.mark.network
def test_distilgpt2_learns_the_help_topics():
    check_run("distilbert/distilgpt2", run_in_new_process(*TOPICS))


def test_a_short_file_of_ones_own_trains_over_several_epochs(tiny, capsys):
    Path("my notes.txt").write_text(NOTES, encoding="utf-8-sig", newline="\r\n")
    run_here(
        *OWN_FILE,
        f"model.name={tiny}",
        "model.lora.target_modules=c_attn",
        "logger=csv",
        "trainer.max_steps=35",
    )
    printed = capsys.readouterr().out
    assert printed_losses(printed)["averaged"] < printed_losses(printed)["before"]
    assert re.search(r"It writes +.Today", printed)
    (best,) = Path().rglob("best.ckpt")
    assert read_metadata(best)["epoch"] > 1


@pytest.mark.parametrize(
    ("saved_as", "mark", "newline", "encoding"),
    [
        ("utf-8", "", "\n", "utf-8-sig"),
        ("utf-8", "\ufeff", "\r\n", "utf-8-sig"),
        ("utf-8", "\ufeff", "\r", "utf-8-sig"),
        ("utf-16-le", "\ufeff", "\r\n", "utf-16"),
        ("utf-16-be", "\ufeff", "\n", "utf-16"),
        ("cp1252", "", "\r\n", "cp1252"),
    ],
)
def test_a_file_is_the_same_text_however_it_was_saved(saved_as, mark, newline, encoding, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("été 1.txt").write_text(mark + NOTES, encoding=saved_as, newline=newline)
    assert lora.read_text("~/été 1.txt", encoding) == NOTES


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"", "utf-8", "has 0 tokens.*lower data.length"),
        (b"Too short.", "utf-8", "has 10 tokens"),
        (NOTES.encode("cp1252"), "utf-8", "not plain text in data.encoding=utf-8.*data.encoding=cp1252"),
        (NOTES.encode("utf-16"), "utf-8-sig", "not plain text.*data.encoding=utf-16"),
        ("No mark".encode("utf-16-le"), "utf-8", "not plain text"),
        (b"PK\3\4\0\0", "cp1252", "not plain text"),
        (b"Text", "ansi-ish", "data.encoding=ansi-ish: unknown encoding"),
    ],
    ids=["empty", "short", "cp1252", "utf-16", "unmarked", "zip", "encoding"],
)
def test_an_unusable_file_is_refused_with_the_remedy(tiny, content, encoding, message):
    Path("notes.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        text(tiny, "notes.txt", encoding)


def test_a_missing_file_a_folder_and_a_huge_file_are_refused_before_any_model_is_read():
    with Path("huge.txt").open("wb") as file:
        file.truncate(lora.LARGEST_FILE + 1)
    for path, message in (("missing.txt", "not a file"), (".", "not a file"), ("huge.txt", "over 20 MB")):
        with pytest.raises(ConfigError, match=message):
            text("./no model", path)


def test_no_block_is_in_two_splits(tiny):
    Path("numbers.txt").write_text(" ".join(map(str, range(1000))))
    data = text(tiny, "numbers.txt")
    assert [len(split) for split in (data.train, data.val, data.test)] == [49, 5, 5]
    assert len(torch.cat([data.train, data.val, data.test]).unique(dim=0)) == 59
