"""Settings on a table's columns that contradict each other, or would do nothing."""

from sitefold.settings.schema import BUILT_IN_MODELS, Settings

_FOR_TABLES = ("features", "ignore", "categorical")
_FOR_IMAGES = ("labels", "intensity", "image_size", "normalize", "skip_unreadable")


def table_refusals(settings: Settings) -> list[str]:
    data, model = settings.data, settings.model.name
    if data.name != "table":
        return [f'data.{key} is for data.name = "table". Remove it' for key in _FOR_TABLES if getattr(data, key)]
    found = [f"data.{key} is for images, not for a table. Remove it" for key in _FOR_IMAGES if getattr(data, key)]
    is_built_in = model in BUILT_IN_MODELS or model.startswith(("torchvision:", "timm:"))
    if is_built_in and model not in ("linear", "mlp") and not settings.train.script:
        found.append(f'The model {model} cannot take a table. Set model.name to "linear", "mlp" or "my_file:build"')
    targets = data.target if isinstance(data.target, list) else [data.target]
    others = {"target": targets, "time": [data.time], "event": [data.event], "group": [data.group]}
    role_of = {_key(name): role for role, names in ({"ignore": data.ignore} | others).items() for name in names if name}
    for key in ("features", "categorical"):
        found += [
            f"The column {name!r} is in both data.{key} and data.{role_of[_key(name)]}. Take it out of one"
            for name in getattr(data, key) or []
            if _key(name) in role_of
        ]
    features = set(map(_key, data.features or data.categorical))
    return found + [
        f"data.categorical has {name!r}, which is not in data.features. Add it there, or take it out"
        for name in data.categorical
        if _key(name) not in features
    ]


def _key(name: str) -> str:
    return " ".join(name.casefold().split())
