"""What each `train.engine` needs and forbids, for code that must know it without importing torch."""

from sitefold.config.declarations import Refusals
from sitefold.config.schema import Settings


class EngineSpec:
    """Declares an engine. As it stands, it is DDP's."""

    implementation = "sitefold.engines.ddp:DdpEngine"  # imported only by a site that uses it
    needs_process_group = False  # even on one rank

    def shards_parameters(self, settings: Settings) -> bool:
        """Whether a rank holds a layer whole only while that layer runs."""
        return False

    def describe(self, settings: Settings) -> str:
        """Its name, as it is shown to the user."""
        return settings.train.engine

    def refusals(self, settings: Settings) -> Refusals:
        """The settings that it cannot work with, as `{message: whether it applies}`."""
        return {}


class _DeepSpeed(EngineSpec):
    implementation = "sitefold.engines.deepspeed_engine:DeepSpeedEngine"
    needs_process_group = True

    def shards_parameters(self, settings: Settings) -> bool:
        return settings.deepspeed.zero_stage == 3

    def describe(self, settings: Settings) -> str:
        return f"deepspeed (ZeRO-{settings.deepspeed.zero_stage})"

    def refusals(self, settings: Settings) -> Refusals:
        return _on_compiling(settings) | {
            "deepspeed.offload_optimizer needs deepspeed.zero_stage 1, 2 or 3, and it is 0": (
                settings.deepspeed.offload_optimizer and settings.deepspeed.zero_stage == 0
            )
        }


class _Fsdp(EngineSpec):
    implementation = "sitefold.engines.fsdp_engine:FsdpEngine"
    needs_process_group = True

    def shards_parameters(self, settings: Settings) -> bool:
        return True

    def refusals(self, settings: Settings) -> Refusals:
        return _on_compiling(settings) | {
            'train.engine = "fsdp" has no loss scaling, which fp16 needs. Set train.precision = "bf16", or '
            'train.engine = "deepspeed"': settings.train.precision == "fp16"
        }


def _on_compiling(settings: Settings) -> dict[str, object]:
    return {'train.compile works only with train.engine = "ddp". Turn it off for this site': settings.train.compile}


ENGINES = {"ddp": EngineSpec(), "deepspeed": _DeepSpeed(), "fsdp": _Fsdp()}
