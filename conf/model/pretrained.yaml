# Features from a `transformers` image encoder. Needs the `pretrained` extra.
name: pretrained
_target_: anomaly.models.pretrained.Pretrained
default_detector: neighbor
prefers: {colour: true}
encoder: facebook/dinov2-small # Hugging Face model name, or a directory with safetensors weights
side: 126 # input size in pixels, rounded to a multiple of the encoder's patch size
