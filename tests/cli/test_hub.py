"""Models of transformers, tiny and random, in folders."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from tests.cli.support import assert_reports

ENCODER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
BOTH = {
    f"{part}_{name}": value
    for part in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
TOKENS = {"vocab_size": 9, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONVOLUTIONS = {"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
MODELS = {
    "GPT2LMHeadModel": dict(n_embd=8, n_layer=1, n_head=2, n_positions=8, **TOKENS),
    "WhisperForConditionalGeneration": dict(
        d_model=8, num_mel_bins=4, max_source_positions=6, **BOTH, **TOKENS
    ),
    "Wav2Vec2ForCTC": dict(
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **ENCODER, **CONVOLUTIONS
    ),
    "ViTForImageClassification": dict(image_size=8, patch_size=4, num_channels=1, **ENCODER),
}


def saved(name="GPT2LMHeadModel", dtype=torch.float32, **options):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name])).to(dtype)
    model.save_pretrained("folder", **options)
    return model


def edit_config(**changes):
    path = Path("folder/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_text_speech_and_images_get_exact_spectra(name, run):
    model = saved(name, max_shard_size="1KB")
    assert len(list(Path("folder").glob("*.safetensors"))) > 1
    text = run("folder", "--exact", "--json")
    assert_reports(text, model)
    report = json.loads(text)
    assert all(row["spectrum"] for row in report["layers"])
    assert report["model"]["builder"] == f"transformers.{name}.from_pretrained('folder')"


def test_another_length_in_half_precision(run):
    saved("Wav2Vec2ForCTC", torch.bfloat16)
    report = json.loads(run("folder", "--input-size", "200", "--json"))
    assert report["layers"][0]["spectrum"]["grid"] == [40]


def test_arguments_change_the_config(run):
    saved("Wav2Vec2ForCTC")
    words = "folder --input-size 200 --json --args conv_stride=(2,2)"
    assert json.loads(run(*words.split()))["layers"][0]["spectrum"]["grid"] == [100]


def test_a_checkpoint_of_the_trainer(run):
    model = saved()
    settings = transformers.TrainingArguments(
        "run", max_steps=1, learning_rate=0.1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    data = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    assert_reports(run("run/checkpoint-1", "--json"), model)
    assert_reports(run("folder", "--checkpoint", "run/checkpoint-1", "--json"), model)
    model.save_pretrained("shards", max_shard_size="1KB")
    assert_reports(run("folder", "--checkpoint", "shards", "--json"), model)
    next(Path("shards").glob("*.safetensors")).unlink()
    with pytest.raises(SystemExit, match=r"No such file.*model-0000"):
        run("folder", "--checkpoint", "shards")


def test_the_class_count_is_read_from_a_checkpoint(run):
    model = saved("ViTForImageClassification")
    model.classifier = torch.nn.Linear(8, 5)
    torch.save({"state_dict": model.state_dict()}, "weights")
    assert_reports(run("folder", "--checkpoint", "weights", "--json"), model)
    model.save_pretrained("tuned")  # under the names of transformers 4
    assert_reports(run("folder", "--checkpoint", "tuned", "--json"), model)
    with pytest.raises(SystemExit, match="tuned does not fit"):
        run("folder", "--checkpoint", "tuned", "--args", "qkv_bias=False")
    with pytest.raises(SystemExit, match="tuned does not fit"):
        run("folder", "--checkpoint", "tuned", "--args", "num_hidden_layers=2")


OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        (OWN_CODE | {"model_type": "own"}, "", "runs no code"),
        (OWN_CODE | {"architectures": ["Model"]}, "", "runs no code"),
        (OWN_CODE, "--args trust_remote_code=True", "runs no code"),
        ({"architectures": ["pipeline"]}, "", "runs no code"),
        ({"model_type": "own"}, "", "could not read the config"),
        ({"quantization_config": {"quant_method": "gptq"}}, "", "is quantized"),
        ({"n_layer": 2}, "", "no weights that fit 'transformer.h.1"),
        ({}, "--args n_inner=4", "no weights that fit 'transformer.h.0.mlp"),
        ({}, "--args nope=1", "has no 'nope'"),
        ({}, "--input-size 99", "cannot run on an input of shape"),
    ],
)
def test_a_bad_folder_gets_its_cause_named(changes, arguments, message, run):
    saved()
    Path("folder/own.py").write_text("open('ran', 'w')")
    edit_config(**changes)
    with pytest.raises(SystemExit, match=message):
        run("folder", *arguments.split())
    assert not Path("ran").exists()


def test_a_known_model_is_read_without_the_code_that_its_config_names(run):
    model = saved()
    Path("folder/own.py").write_text("open('ran', 'w')")
    edit_config(**OWN_CODE, attn_implementation="flash_attention_2")
    assert_reports(run("folder", "--exact", "--json"), model)
    assert not Path("ran").exists()
