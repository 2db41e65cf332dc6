"""Pretrained models from Hugging Face. `files` imports none of its libraries until it must."""
