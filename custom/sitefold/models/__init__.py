"""The models that a job can name: built-in networks, torchvision's, timm's, Hugging Face's and the user's own."""
