"""Features from pretrained encoders, tested on tiny randomly initialised ones."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from anomaly.errors import InputError
from anomaly.models.pretrained import Pretrained
from anomaly.samples import Batch, ImageLayout

transformers = pytest.importorskip("transformers")

RGB_LAYOUT = ImageLayout(("red", "green", "blue"), 28, 2, 9)
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
TINY_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 7}


def save_encoder(directory, kind="dinov2", seed=0):
    torch.manual_seed(seed)
    resnet_config = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = transformers.AutoConfig.for_model(
        kind, **resnet_config if kind == "resnet" else TINY_CONFIG
    )
    network = transformers.AutoModel.from_config(config).eval()
    network.save_pretrained(directory)
    processor = {"image_mean": MEAN, "image_std": STD}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return network


def encode_images(model, image):
    batch = Batch(torch.arange(len(image)), image, torch.ones_like(image[:, :1], dtype=bool))
    with torch.no_grad():
        return model.predict_step(batch).values


def test_features_match_encoder_output_on_flipped_normalised_image(tmp_path):
    network, image = save_encoder(tmp_path), torch.rand(2, 3, 28, 28)
    pixels = (image.flip(2) - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    expected = network(pixel_values=pixels).last_hidden_state.mean(1)
    torch.testing.assert_close(
        encode_images(Pretrained(RGB_LAYOUT, str(tmp_path), 28), image), expected
    )


@pytest.mark.parametrize(("kind", "bands"), [("dinov2", 1), ("vit", 7), ("resnet", 3)])
def test_encoder_accepts_any_band_count_and_size(tmp_path, kind, bands):
    save_encoder(tmp_path, kind)
    model = Pretrained(ImageLayout(tuple("abcdefg"[:bands]), 33, 2, 9), str(tmp_path), 30)
    image = torch.randn(3, bands, 33, 33)
    values = encode_images(model, image)
    assert values.shape == (3, len(model.feature_names)) == (3, 16)
    torch.testing.assert_close(encode_images(model, image[1:2].flip(1))[0], values[1])


def test_cache_key_changes_with_encoder_files(tmp_path):
    def compute_key():
        return Pretrained(RGB_LAYOUT, str(tmp_path), 28).external_cache_key

    save_encoder(tmp_path)
    first = compute_key()
    assert compute_key() == first
    save_encoder(tmp_path, seed=1)
    second = compute_key()
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.1, 0.1]}')
    assert len({first, second, compute_key()}) == 3


def test_cache_key_ignores_unused_random_pooler(tmp_path):
    config = save_encoder(tmp_path, "vit").config
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    assert (
        len({Pretrained(RGB_LAYOUT, str(tmp_path), 28).external_cache_key for _ in range(2)}) == 1
    )


def test_masked_autoencoder_is_rejected_unless_it_keeps_all_patches(tmp_path):
    save_encoder(tmp_path, "vit_mae")
    with pytest.raises(InputError, match=r"is not deterministic.*mask_ratio"):
        Pretrained(RGB_LAYOUT, str(tmp_path), 28)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"mask_ratio": 0.0}))
    model, image = Pretrained(RGB_LAYOUT, str(tmp_path), 28), torch.rand(2, 3, 28, 28)
    torch.testing.assert_close(encode_images(model, image), encode_images(model, image))


def convert_weights_to_pickle(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def truncate_weights(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:1000])


def remove_one_weight(directory):
    weights = load_file(directory / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def add_remote_code(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (directory / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": classes})
    )


@pytest.mark.parametrize(
    "corrupt_directory",
    [convert_weights_to_pickle, truncate_weights, remove_one_weight, add_remote_code],
)
def test_invalid_directory_raises_one_line_error(tmp_path, corrupt_directory):
    save_encoder(tmp_path)
    corrupt_directory(tmp_path)
    with pytest.raises(InputError, match=f"^model.encoder={tmp_path} [^\n]*$"):
        Pretrained(RGB_LAYOUT, str(tmp_path), 28)
    assert not (tmp_path / "ran").exists()


def test_missing_directory_or_library_is_reported(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent cannot be loaded"):
        Pretrained(RGB_LAYOUT, str(tmp_path / "absent"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install"):
        Pretrained(RGB_LAYOUT, str(tmp_path))
