from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_kit import load_from_checkpoint
from tests.cli.folders import run, run_json
from tests.examples.script import QUICK, example, run_here


def test_a_multirun_names_its_folders_and_ends_with_the_table(capsys):
    settings = ["optimizer.lr=1e-5,1e-2", "+api_key=hunter2", "+notes=a/b", "run_name=sweep", "logger=csv"]
    losses = run_here("--multirun", *settings, *QUICK, "callbacks.watch=null", "callbacks.executable=null")
    jobs = sorted(path.name for path in Path("outputs/sweep").glob("[0-9]-*"))
    assert [job.partition("+logger")[0] for job in jobs] == [
        "0-optimizer.lr_1e-05+api_key+notes_b",
        "1-optimizer.lr_0.01+api_key+notes_b",
    ]
    header, *rows = map(str.split, capsys.readouterr().out.partition("ls outputs/sweep\n")[2].splitlines())
    assert header == ["checkpoint", "step", "val/loss", "size", "averages", "base", "optimizer.lr"]
    best = {row[0].partition("/")[0]: float(row[2]) for row in rows if row[0].endswith("best.ckpt")}
    assert best == pytest.approx(dict(zip(jobs, losses, strict=True)), rel=1e-5)
    assert list(best.values()) == sorted(best.values())


def test_the_best_two_of_a_lora_sweep_are_averaged_and_loaded_by_from_pretrained():
    example("random_gpt2").save_random_gpt2("gpt2", vocab_size=257, n_embd=64, n_layer=1, n_head=2)
    Path("notes.txt").write_text("A sweep is a heap of files.\n" * 40)
    settings = ["experiment=lora", "model.name=gpt2", "data.path=notes.txt", "run_name=sweep", "logger=csv"]
    settings += ["trainer.max_steps=4", "trainer.val_check_interval=4", "report=null", "callbacks.watch=null"]
    losses = run_here("--multirun", "optimizer.lr=3e-2,1e-4,1e-2", *settings)
    jobs = sorted(Path("outputs/sweep").glob("[0-9]-*/checkpoints/best.ckpt"))
    ranked = [path for _, path in sorted(zip(losses, jobs, strict=True))]
    listed = [Path(row["path"]) for row in run_json("ls outputs/sweep")["checkpoints"]]
    assert [path for path in listed if path in jobs] == ranked

    run("average outputs/sweep --best 2 --out mean.ckpt")
    run("export mean.ckpt tuned --format pretrained")
    a, b = (torch.load(path)["state_dict"] for path in ranked[:2])
    module = load_from_checkpoint(example("lora").LanguageModel, ranked[2]).eval()
    module.load_state_dict({key: (a[key] + b[key]) / 2 for key in a}, strict=False)
    tokens = torch.arange(32)[None]
    tuned, base = (AutoModelForCausalLM.from_pretrained(name)(tokens).logits for name in ("tuned", "gpt2"))
    torch.testing.assert_close(tuned, module.net(tokens).logits)
    assert not torch.allclose(tuned, base, atol=1e-3)
