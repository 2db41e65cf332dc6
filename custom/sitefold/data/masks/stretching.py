"""The one way in which a picture gets the model's size, for training and for `predict`."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def stretched(picture: Image.Image, side: int) -> NDArray[np.uint8]:
    """Whole, where a classifier takes the centre: every pixel needs its class."""
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))
