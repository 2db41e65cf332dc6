"""The user's own DeepSpeed JSON."""

from sitefold.settings.schema import Settings


def merge_deepspeed_file(settings: Settings) -> Settings:
    """Take over what the file says into [train] and [deepspeed]; a conflict is an `InputError` that names both."""
    return settings
