"""The readers under the names that `catalog.KINDS` gives them."""

from sitefold.data.built_in import read_built_in as built_in
from sitefold.data.images.folder import read_folder as folder
from sitefold.data.user_loader import read_user_data as users_own

__all__ = ["built_in", "folder", "users_own"]
